"""What a recipe comes to on given hardware. `check` prints it, and the reservation follows it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Literal

from grpo.architecture import Architecture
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
}
_MEMORY_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes")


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


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    hardware: Hardware
    architecture: Architecture
    dtype: ComputeDtype
    generator: Literal["torch", "vllm"]
    refit: Literal["shared weights", "shared memory", "CUDA IPC"]
    scorers: int
    longest_sequence: int
    engine_memory_share: float | None
    """The share of the GPU that vLLM takes while it is awake."""

    @property
    def device(self) -> Literal["cpu", "cuda"]:
        return "cuda" if self.hardware.gpu else "cpu"

    @property
    def shares_weights(self) -> bool:
        return self.refit == "shared weights"

    @property
    def compiles_layers(self) -> bool:
        """Routing gives an expert another shape in every pass, and so do unpacked sequences."""
        fixed_shapes = not self.architecture.has_experts and self.architecture.unusual_attention is None
        return self.device == "cuda" and self.recipe.trainer.compile and fixed_shapes

    @property
    def fingerprint(self) -> str:
        """Of the settings that decide what a step samples and learns. The others change only how fast."""
        recipe, method = self.recipe, asdict(self.recipe.algorithm.method)
        settings = recipe.model_dump(include={"rollout", "optimizer"})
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
    generator = _generator(recipe.generator, hardware)
    native: ComputeDtype = "bfloat16" if hardware.has_bfloat16 else "float32"
    dtype = native if recipe.model.dtype == "auto" else recipe.model.dtype
    shares_weights = generator == "torch" and recipe.generator.colocated
    longest = longest_prompt + recipe.longest_completion
    engine_share = None
    if hardware.gpu:
        spare = _spare_gpu_bytes(recipe, hardware.gpu, architecture, dtype, longest)
        if generator == "vllm":
            total = hardware.gpu.total_bytes
            engine_share = _engine_bytes(recipe, architecture, dtype, longest, spare, total) / total
    return Plan(
        recipe=recipe,
        hardware=hardware,
        architecture=architecture,
        dtype=dtype,
        generator=generator,
        refit="shared weights" if shares_weights else "CUDA IPC" if hardware.gpu else "shared memory",
        scorers=recipe.cluster.scorers or min(hardware.cores, 16),
        longest_sequence=longest,
        engine_memory_share=engine_share,
    )


def _generator(settings: Generator, hardware: Hardware) -> Literal["torch", "vllm"]:
    fastest: Literal["torch", "vllm"] = "vllm" if hardware.gpu and hardware.has_vllm else "torch"
    backend = fastest if settings.backend == "auto" else settings.backend
    if backend == "vllm" and not hardware.has_vllm:
        raise BadInput("`generator.backend` is vllm, which is not installed. Install grpoflow[vllm].")
    if backend == "torch" and (settings.vllm or settings.wake != "staged"):
        raise BadInput(
            f"`generator.{'vllm' if settings.vllm else 'wake'}` is for vLLM, but the generator here is torch. "
            "Remove it, or set `generator.backend=vllm`."
        )
    if hardware.gpu and not settings.colocated:
        raise BadInput("`generator.colocated: false` works only on a CPU. A generator cannot have its own GPUs yet.")
    return backend


def _spare_gpu_bytes(recipe: Recipe, gpu: Gpu, architecture: Architecture, dtype: ComputeDtype, longest: int) -> int:
    """What the trainer leaves free between its steps. Raises if its own steps cannot fit."""
    memory = training_memory(recipe, architecture, dtype, longest)
    if memory.resident + memory.gradient > gpu.free_bytes:
        fitting = settings_that_fit(recipe, architecture, dtype, longest, gpu.free_bytes)
        raise BadInput(
            f"Training needs {(memory.resident + memory.gradient) / GB:.1f} GB before any activations, and the "
            f"{gpu.name} has {gpu.free_bytes / GB:.1f} GB free. "
            + (f"Set `{' '.join(fitting)}`." if fitting else _advice(recipe))
        )
    return gpu.free_bytes - memory.resident


def _engine_bytes(
    recipe: Recipe, architecture: Architecture, dtype: ComputeDtype, longest: int, spare: int, total: int
) -> float:
    fixed = architecture.parameters * value_bytes(dtype) + _ENGINE_WORKSPACE
    one_sequence = longest * architecture.cache_values_per_token * value_bytes(dtype)
    spare -= int(recipe.generator.bucket_megabytes * 10**6) + _ENGINE_MARGIN
    chosen = recipe.generator.vllm
    needed = fixed + (_number(chosen.get("kv_cache_memory_bytes")) or one_sequence)
    if share := _number(chosen.get("gpu_memory_utilization")):
        needed = max(needed, share * total)
    if needed > spare:
        asked = [f"`generator.vllm.{key}`" for key in _MEMORY_ARGUMENTS if key in chosen]
        raise BadInput(
            f"vLLM needs {needed / GB:.1f} GB, and the trainer leaves {spare / GB:.1f} GB of the GPU. "
            + (f"Lower or remove {' and '.join(asked)}." if asked else _advice(recipe))
        )
    if share:
        return share * total
    # Recurrent layers keep a state for each sequence, of a size that only vLLM knows.
    return spare if architecture.unusual_attention else min(fixed + one_sequence * recipe.generator.max_batch, spare)


def _number(value: object) -> float:
    """vLLM's own check refuses the rest."""
    return value if isinstance(value, int | float) else 0


def _advice(recipe: Recipe) -> str:
    if not recipe.trainer.optimizer_offload:
        return "Set `trainer.optimizer_offload=true`."
    return "Set `algorithm.kl=0`." if recipe.algorithm.kl else "Choose a smaller model or a larger GPU."
