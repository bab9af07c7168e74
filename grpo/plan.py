"""What a recipe comes to on given hardware. `check` prints it, and the reservation follows it."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import Literal

from grpo.architecture import Architecture
from grpo.cluster.placement import Need, Request
from grpo.errors import BadInput
from grpo.memory import GB, settings_that_fit, training_memory, value_bytes
from grpo.recipe import ComputeDtype, Generator, Recipe

_ENGINE_WORKSPACE = 3 * GB  # The activations of vLLM's forward pass.
_ENGINE_MARGIN = 2 * GB  # Beyond vLLM's share: its CUDA graphs, and a bucket that grows to the largest tensor.
_PROMPT_SETTINGS = {
    "prompt_column",
    "answer_column",
    "template",
    "system_prompt",
    "chat_template",
    "chat_template_args",
    "image_column",
    "processor_args",
}
_WIDER = "Raise `generator.tensor_parallel`."
_MEMORY_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes")


Device = Literal["cpu", "cuda"]
Engine = Literal["torch", "vllm", "megatron"]
Refit = Literal["shared weights", "shared memory", "CUDA IPC", "broadcast"]


@dataclass(frozen=True)
class Gpu:
    name: str
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpu: Gpu | None
    has_bfloat16: bool
    has_vllm: bool
    gpu_ids: tuple[str, ...] = ("0",)
    processor: str = ""

    @property
    def summary(self) -> str:
        return f"{self.gpu.name if self.gpu else 'no GPU'}, {self.cores} cores {self.processor}".strip()


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    hardware: Hardware
    """Of the machine that the plan was made on. On a cluster of other nodes, each worker puts in its own."""
    architecture: Architecture
    device: Device
    dtype: ComputeDtype
    generator: Engine
    refit: Refit
    request: Request
    longest_sequence: int
    engine_memory_share: float | None = None
    """The share of the GPU that vLLM takes while it is awake."""

    def on(self, hardware: Hardware) -> "Plan":
        """With the memory shared out for the GPU of `hardware`. Raises if that cannot hold the run."""
        plan = replace(self, hardware=hardware)
        if self.generator == "vllm" and not hardware.has_vllm:
            raise BadInput("`generator.backend` is vllm, which the workers' Python lacks. Install grpoflow[vllm].")
        if self.device == "cpu":
            return plan
        if (gpu := hardware.gpu) is None:
            raise BadInput("The workers find no GPU. Set `cluster.device=cpu` to do without.")
        spare = _spare_gpu_bytes(plan, gpu)
        spare = spare if self.recipe.generator.colocated else gpu.free_bytes - _ENGINE_MARGIN
        if self.generator == "megatron":
            _require_room_to_generate(plan, spare)
        if self.generator != "vllm":
            return plan
        return replace(plan, engine_memory_share=_engine_bytes(plan, spare, gpu.total_bytes) / gpu.total_bytes)

    @property
    def shares_weights(self) -> bool:
        return self.refit == "shared weights"

    @property
    def engine_size(self) -> int:
        """Ranks that generate together, and get the same prompts."""
        return self.request.trainer.slots if self.shares_weights else self.request.generator.group

    @property
    def saves_in_place(self) -> bool:
        """An offloaded optimizer's state is written from where it is, since a copy would double the host's memory."""
        return self.recipe.trainer.optimizer_offload and self.recipe.trainer.workers == 1

    @property
    def compiles_layers(self) -> bool:
        """Routing gives an expert another shape in every pass, and so do unpacked sequences."""
        fixed_shapes = not self.architecture.has_experts and self.architecture.unusual_attention is None
        trainer = self.recipe.trainer
        return self.device == "cuda" and trainer.backend == "fsdp" and trainer.compile and fixed_shapes

    @property
    def fingerprint(self) -> str:
        """Of the settings that decide what a step samples and learns. The others change only how fast."""
        recipe, method = self.recipe, asdict(self.recipe.algorithm.method)
        settings = recipe.model_dump(include={"rollout", "optimizer"})
        settings["freeze_router"] = recipe.trainer.megatron.freeze_router
        settings["turns"] = recipe.turns.model_dump(exclude={"timeout", "concurrency"})
        algorithm = recipe.algorithm.model_dump(exclude={"name", "max_logprob_gap"}) | method
        data = recipe.data.model_dump(include=_PROMPT_SETTINGS)
        horizon = None if recipe.optimizer.schedule == "constant" else recipe.steps
        return _digest([settings, algorithm, data, self.dtype, horizon, prompt_limit(recipe, self.architecture)])

    @property
    def evaluation_fingerprint(self) -> str:
        return _digest([self.fingerprint, self.recipe.evaluate.model_dump(exclude={"every"})])


def _digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:16]


def prompt_limit(recipe: Recipe, architecture: Architecture) -> int:
    wanted, context, new = recipe.data.max_prompt_tokens, architecture.context, recipe.longest_completion
    if context is None:
        return wanted or 2**31
    if new + (wanted or 1) > context:
        raise BadInput(
            f"`max_new_tokens` ({new}) and {f'`data.max_prompt_tokens` ({wanted})' if wanted else 'a prompt'} "
            f"do not fit in the model's context of {context} tokens."
        )
    return wanted or context - new


def make_plan(recipe: Recipe, hardware: Hardware, architecture: Architecture, longest_prompt: int) -> Plan:
    cluster = recipe.cluster
    usual: Device = "cuda" if hardware.gpu or not cluster.is_local else "cpu"
    device = usual if cluster.device == "auto" else cluster.device
    generator = _generator(recipe.generator, device, hardware.has_vllm or not cluster.is_local)
    # Other nodes' hardware is not known yet, and the type must not change with the node that a run resumes on.
    has_bfloat16 = hardware.has_bfloat16 if cluster.is_local and device == usual else device == "cuda"
    native: ComputeDtype = "bfloat16" if has_bfloat16 else "float32"
    if architecture.sees_images and "megatron" in (recipe.trainer.backend, generator):
        raise BadInput(
            f"{architecture.name} takes images, which the megatron backends do not. "
            "Set `trainer.backend=fsdp`, and `generator.backend` to vllm or torch."
        )
    plan = Plan(
        recipe=recipe,
        hardware=hardware,
        architecture=architecture,
        device=device,
        dtype=native if recipe.model.dtype == "auto" else recipe.model.dtype,
        generator=generator,
        refit=_refit(recipe, generator, device),
        request=_request(recipe),
        longest_sequence=longest_prompt + recipe.longest_completion,
    )
    if not cluster.is_local:
        return plan
    if device == "cuda" and hardware.gpu and plan.request.slots > len(hardware.gpu_ids):
        raise BadInput(
            f"The run needs {plan.request.slots} GPUs, and this machine has {len(hardware.gpu_ids)}. "
            "Lower `trainer.workers` or `generator.workers`, or set `generator.colocated` or `cluster.kind`."
        )
    return plan.on(hardware)


def _generator(settings: Generator, device: Device, has_vllm: bool) -> Engine:
    fastest: Engine = "vllm" if device == "cuda" and has_vllm else "torch"
    backend = fastest if settings.backend == "auto" else settings.backend
    for key in {"torch": ("vllm", "wake", "tensor_parallel"), "megatron": ("vllm", "wake"), "vllm": ()}[backend]:
        if getattr(settings, key) != getattr(Generator(), key):
            raise BadInput(
                f"`generator.{key}` is for vLLM, but the generator here is {backend}. "
                "Remove it, or set `generator.backend=vllm`."
            )
    return backend


def _refit(recipe: Recipe, generator: Engine, device: Device) -> Refit:
    """The table of routes."""
    trainer, settings = recipe.trainer, recipe.generator
    if not settings.colocated:
        return "broadcast"
    if generator == "megatron":
        if trainer.backend != "megatron":
            raise BadInput(
                "A colocated megatron generator uses the weights of a megatron trainer. "
                "Set `trainer.backend=megatron` or `generator.colocated=false`."
            )
        if settings.workers or settings.tensor_parallel > 1:
            raise BadInput(
                "A colocated megatron generator is split as its trainer is. "
                "Remove `generator.workers` and `generator.tensor_parallel`."
            )
        return "shared weights"
    if (generator, trainer.backend, trainer.workers) == ("torch", "fsdp", 1):
        return "shared weights"
    return "CUDA IPC" if device == "cuda" else "shared memory"


def _request(recipe: Recipe) -> Request:
    trainers, generator, cluster = recipe.trainer.workers, recipe.generator, recipe.cluster
    engines = generator.workers or (max(trainers // generator.tensor_parallel, 1) if generator.colocated else 1)
    need = Need(engines * generator.tensor_parallel, generator.tensor_parallel)
    if generator.colocated and need.slots > trainers:
        raise BadInput(
            f"A colocated generator runs on the trainer's {trainers} worker(s), and this one needs {need.slots}. "
            "Raise `trainer.workers`, or set `generator.colocated=false`."
        )
    training = Need(trainers, recipe.trainer.megatron.neighbours)
    request = Request(training, need, generator.colocated, cluster.gpus_per_node, cluster.segment_size)
    for role, own in zip(("trainer", "generator"), request.needs, strict=True):
        if own.slots % request.segment_slots:
            raise BadInput(
                f"The {role}'s {own.slots} GPU(s) are no whole number of segments, which have "
                f"{cluster.segment_size} x {cluster.gpus_per_node} by `cluster.segment_size` and `gpus_per_node`."
            )
    return request


def _spare_gpu_bytes(plan: Plan, gpu: Gpu) -> int:
    """What the trainer leaves free between its steps. Raises if its own steps cannot fit."""
    facts = plan.recipe, plan.architecture, plan.dtype, plan.longest_sequence
    memory = training_memory(*facts)
    if memory.resident + memory.gradient > gpu.free_bytes:
        fitting = settings_that_fit(*facts, gpu.free_bytes)
        raise BadInput(
            f"Training needs {(memory.resident + memory.gradient) / GB:.1f} GB before any activations, and the "
            f"{gpu.name} has {gpu.free_bytes / GB:.1f} GB free. "
            + (f"Set `{' '.join(fitting)}`." if fitting else _advice(plan.recipe))
        )
    return gpu.free_bytes - memory.resident


def _engine_bytes(plan: Plan, spare: int, total: int) -> float:
    recipe, architecture, longest, dtype = plan.recipe, plan.architecture, plan.longest_sequence, plan.dtype
    fixed = architecture.parameters * value_bytes(dtype) // recipe.generator.tensor_parallel + _ENGINE_WORKSPACE
    one_sequence = longest * architecture.cache_values_per_token * value_bytes(dtype)
    spare -= int(recipe.generator.bucket_megabytes * 10**6) + _ENGINE_MARGIN
    chosen = recipe.generator.vllm
    needed = fixed + (_number(chosen.get("kv_cache_memory_bytes")) or one_sequence)
    if share := _number(chosen.get("gpu_memory_utilization")):
        needed = max(needed, share * total)
    if needed > spare:
        asked = [f"`generator.vllm.{key}`" for key in _MEMORY_ARGUMENTS if key in chosen]
        raise BadInput(
            f"vLLM needs {needed / GB:.1f} GB, and {spare / GB:.1f} GB of the GPU are left for it. "
            + (
                f"Lower or remove {' and '.join(asked)}."
                if asked
                else f"{_WIDER} {_advice(recipe) * recipe.generator.colocated}".strip()
            )
        )
    if share:
        return share * total
    # Recurrent layers keep a state for each sequence, of a size that only vLLM knows.
    return spare if architecture.unusual_attention else min(fixed + one_sequence * recipe.generator.max_batch, spare)


def _require_room_to_generate(plan: Plan, spare: int) -> None:
    """Megatron's cache has room for the longest sequences from the start."""
    recipe, model, split, size = plan.recipe, plan.architecture, plan.recipe.trainer.megatron, value_bytes(plan.dtype)
    ranks = split.tensor_parallel * split.pipeline_parallel if plan.shares_weights else plan.engine_size
    rows = min(recipe.generator.max_batch, recipe.rollout.prompts * recipe.rollout.group)
    cache = rows * plan.longest_sequence * model.cache_values_per_token * size // ranks
    weights = 0 if plan.shares_weights else model.parameters * size // ranks
    if weights + cache > spare:
        raise BadInput(
            f"The megatron generator needs {(weights + cache) / GB:.1f} GB a GPU, and {spare / GB:.1f} GB are left "
            f"for it. {_WIDER if weights > spare else 'Lower `generator.max_batch`, or use vLLM.'}"
        )


def _number(value: object) -> float:
    """vLLM's own check refuses the rest."""
    return value if isinstance(value, int | float) else 0


def _advice(recipe: Recipe) -> str:
    if recipe.trainer.backend == "megatron":
        return "Split the model further under `trainer.megatron`."
    if not recipe.trainer.optimizer_offload:
        return "Set `trainer.optimizer_offload=true`."
    return "Set `algorithm.kl=0`." if recipe.algorithm.kl and not recipe.model.lora else "Raise `trainer.workers`."
