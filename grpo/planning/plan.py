"""A recipe resolved for given hardware. `check` prints this plan, and the reservation follows it."""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from grpo.algorithm.method_code import MethodCode
from grpo.algorithm.settings import Algorithm
from grpo.config.recipe import ComputeDtype, Generator, Recipe
from grpo.data.problems import Split
from grpo.errors import BadInput
from grpo.planning.architecture import Architecture
from grpo.planning.cuda_allocator import require_shareable
from grpo.planning.fingerprints import evaluation_fingerprint, training_fingerprint
from grpo.planning.fitting import fits_to_try, unhindered_fit
from grpo.planning.generator_memory import engine_bytes, require_room_to_generate
from grpo.planning.memory import GB, STATE_BYTES, Fit, Workload, compiles_head, compiles_layers
from grpo.planning.placement import Need, Request
from grpo.planning.teacher import TOKENS_IN_A_PASS, teacher_bytes, teacher_workers, teachers_recipe
from grpo.turns.settings import AGENT_REQUEST_TOKENS

Device = Literal["cpu", "cuda"]
Engine = Literal["torch", "vllm", "megatron"]
ModelRole = Literal["trainer", "generator", "teacher"]
Refit = Literal["shared weights", "shared memory", "CUDA IPC", "broadcast", "none"]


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
    host_bytes: int | None = None

    @property
    def summary(self) -> str:
        return f"{self.gpu.name if self.gpu else 'no GPU'}, {self.cores} cores {self.processor}".strip()


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    hardware: Hardware
    """The machine that made the plan. On a remote cluster, each worker substitutes its own hardware."""
    architecture: Architecture
    device: Device
    dtype: ComputeDtype
    generator: Engine
    refit: Refit
    request: Request
    longest_sequence: int
    evaluation_prompts: int
    fit: Fit
    engine_memory_share: float | None = None
    """The share of the GPU that vLLM takes while it is awake."""
    method_code: MethodCode = field(default_factory=MethodCode)
    teacher: Architecture | None = None

    def on(self, hardware: Hardware, fit: Fit | None = None, role: ModelRole | None = None) -> "Plan":
        """This plan with the GPU memory of `hardware` divided between the roles. Raises if the run does not fit.

        `fit` is given where it was chosen for another GPU, as all trainers must have the same. `role` is that of the
        worker on this GPU, which needs no room for the other unless they are colocated.
        """
        plan = replace(self, hardware=hardware, fit=fit or self.fit)
        roles = self.roles
        if role == "teacher" or (role and not self.request.colocated):
            roles = {role}
        if "generator" in roles and self.generator == "vllm" and not hardware.has_vllm:
            raise BadInput("`generator.backend` is vllm, which the workers' Python lacks. Install grpoflow[vllm].")
        if self.device == "cpu":
            return plan
        if (gpu := hardware.gpu) is None:
            raise BadInput("The workers find no GPU. Set `cluster.device=cpu` to do without.")
        gpu = self._beside_the_teacher(gpu, roles)
        *faster, last = [fit] if fit else fits_to_try(self.workload, gpu.free_bytes)
        for option in faster:
            with suppress(BadInput):
                return _shared_out(replace(plan, fit=option), gpu, roles)
        return _shared_out(replace(plan, fit=last), gpu, roles)

    def _beside_the_teacher(self, gpu: Gpu, roles: Collection[str]) -> Gpu:
        """What a colocated teacher leaves of the GPU. Raises if the teacher itself does not fit."""
        if not (self.teacher and self.recipe.teacher):
            return gpu
        is_colocated = self.recipe.teacher.colocated
        needed = teacher_bytes(self.teacher, teacher_workers(self.recipe), self.dtype, self.longest_sequence)
        if needed > gpu.free_bytes and ("trainer" if is_colocated else "teacher") in roles:
            raise BadInput(
                f"The teacher needs {needed / GB:.1f} GB a GPU, and the {gpu.name} has {gpu.free_bytes / GB:.1f} GB "
                "free. Give it more GPUs of its own, with `teacher.colocated=false` and `teacher.workers`."
            )
        return replace(gpu, free_bytes=gpu.free_bytes - needed) if is_colocated and "trainer" in roles else gpu

    @property
    def roles(self) -> set[str]:
        """Those that have workers. An evaluation needs no trainer, and `sft` may need no generator."""
        counts = {"trainer": self.request.trainer.slots, "generator": self.request.generator.slots}
        return {role for role, count in (counts | {"teacher": teacher_workers(self.recipe)}).items() if count}

    @property
    def teachers_plan(self) -> "Plan":
        assert self.teacher
        fit = Fit(TOKENS_IN_A_PASS, activation_checkpointing=False, optimizer_offload=False)
        return replace(self, recipe=teachers_recipe(self.recipe), architecture=self.teacher, fit=fit, teacher=None)

    def with_microbatch_limit(self, tokens: int | None) -> "Plan":
        planned = self.fit.microbatch_tokens
        return replace(self, fit=replace(self.fit, microbatch_tokens=min(planned, tokens or planned)))

    @property
    def algorithm(self) -> Algorithm:
        is_stale = bool(self.recipe.rollout.staleness)
        return self.recipe.algorithm.in_force(uses_vllm=self.generator == "vllm", is_stale=is_stale)

    @property
    def workload(self) -> Workload:
        return Workload(self.recipe, self.architecture, self.dtype, self.longest_sequence)

    @property
    def narrows_files(self) -> bool:
        """Whether fp32 weights are loaded into bfloat16 with unbiased rounding.

        Rounding to nearest would erase the small updates of an earlier run.
        """
        is_wider = self.architecture.stored_as_float32 and self.dtype == "bfloat16"
        return is_wider and self.recipe.model.rounding != "nearest"

    @property
    def published_bytes(self) -> int:
        """The size of the published model, which a consolidated checkpoint also holds."""
        settings, model = self.recipe.publish, self.architecture
        choices = {"auto": self.dtype, "source": "float32" if model.stored_as_float32 else "bfloat16"}
        is_wide = choices.get(settings.dtype, settings.dtype) == "float32"
        return model.adapter_parameters * 4 if settings.adapter else model.parameters * (4 if is_wide else 2)

    @property
    def shares_weights(self) -> bool:
        return self.refit == "shared weights"

    @property
    def engine_size(self) -> int:
        """Ranks that generate together, and get the same prompts."""
        return self.request.trainer.slots if self.shares_weights else self.request.generator.group

    @property
    def engines(self) -> int:
        return 1 if self.shares_weights else self.request.generator.slots // self.engine_size

    @property
    def decodes_in_waves(self) -> bool:
        """True without continuous batching. That needs vLLM on a GPU: on a CPU it would make rounding vary."""
        return self.generator != "vllm" or self.device == "cpu"

    @property
    def in_lockstep(self) -> bool:
        """Whether partial rollouts take a course that no clock decides, so that a run repeats bit for bit."""
        return self.recipe.rollout.partial and self.device == "cpu" and self.request.colocated

    @property
    def rows_of_an_engine(self) -> int:
        return self.recipe.generator.max_batch * self._batches_of_an_engine

    @property
    def completions_in_an_engine(self) -> int:
        """An episode that waits for a tool takes no room in the batch, so more of them may be under way."""
        return max(self.rows_of_an_engine, self.recipe.turns.concurrency * self._has_turns)

    @cached_property
    def _has_turns(self) -> bool:
        return self.recipe.has_turns

    @property
    def completions_in_flight(self) -> int:
        """The most in an engine, with partial rollouts. It begins a group when it is below its share of a step."""
        rollout = self.recipe.rollout
        return min((math.ceil(rollout.prompts / self.engines) + 1) * rollout.group - 1, self.completions_in_an_engine)

    def groups_in_a_wave(self, completions: int) -> int:
        return (
            self.recipe.generator.max_batch // completions * self._batches_of_an_engine if self.decodes_in_waves else 1
        )

    @property
    def _batches_of_an_engine(self) -> int:
        """On the trainers' weights, each replica decodes a batch of its own."""
        return self.recipe.trainer.replicas if self.shares_weights else 1

    @property
    def saves_in_place(self) -> bool:
        """An offloaded optimizer's state is written from where it is, since a copy would double the host's memory."""
        return self.fit.optimizer_offload and self.recipe.trainer.workers == 1

    @property
    def compiles_layers(self) -> bool:
        return self.device == "cuda" and compiles_layers(self.recipe, self.architecture)

    @property
    def compiles_head(self) -> bool:
        return self.device == "cuda" and compiles_head(self.recipe)

    @property
    def fingerprint(self) -> str:
        limit = length_limit(self.recipe, self.architecture, "train")
        return training_fingerprint(self.recipe, self.dtype, limit, self.method_code.fingerprint)

    @property
    def evaluation_fingerprint(self) -> str:
        return evaluation_fingerprint(self.recipe, self.fingerprint)


def length_limit(recipe: Recipe, architecture: Architecture, split: Split) -> int:
    """For a row's prompt, or for its whole conversation if that is given."""
    if recipe.has_given_replies(split):
        return min(recipe.data.max_prompt_tokens or 2**31, architecture.context or 2**31)
    return prompt_limit(recipe, architecture)


def prompt_limit(recipe: Recipe, architecture: Architecture) -> int:
    wanted, context, new = recipe.data.max_prompt_tokens, architecture.context, recipe.longest_completion
    usual = AGENT_REQUEST_TOKENS if recipe.agent else 2**31
    if context is None:
        return wanted or usual
    if new + (wanted or 1) > context:
        raise BadInput(
            f"`max_new_tokens` ({new}) and {f'`data.max_prompt_tokens` ({wanted})' if wanted else 'a prompt'} "
            f"do not fit in the model's context of {context} tokens."
        )
    return wanted or min(context - new, usual)


def make_plan(
    recipe: Recipe,
    hardware: Hardware,
    architecture: Architecture,
    longest_prompt: int,
    evaluation_prompts: int = 0,
    *,
    longest_conversation: int = 0,
    teacher: Architecture | None = None,
) -> Plan:
    cluster = recipe.cluster
    longest_prompt = prompt_limit(recipe, architecture) if recipe.agent else longest_prompt
    usual: Device = "cuda" if hardware.gpu or not cluster.is_local else "cpu"
    device = usual if cluster.device == "auto" else cluster.device
    generator = _generator(recipe.generator, device, hardware.has_vllm or not cluster.is_local)
    # Other nodes' hardware is not known yet, and the type must not change with the node that a run resumes on.
    has_bfloat16 = hardware.has_bfloat16 if cluster.is_local and device == usual else device == "cuda"
    native: ComputeDtype = "bfloat16" if has_bfloat16 else "float32"
    if architecture.stored_as_float32 and not recipe.steps:  # Only a trainer can narrow weights without bias.
        native = "float32"
    longest = max((longest_prompt + recipe.longest_completion) * recipe.needs_generator, longest_conversation)
    if teacher and teacher.context and teacher.context < min(longest, architecture.context or longest):
        raise BadInput(
            f"`teacher.name`: its context of {teacher.context:,} tokens may be too short for a prompt and its "
            f"completion, which have up to {longest:,}. Lower `rollout.max_new_tokens` or `data.max_prompt_tokens`."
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
        longest_sequence=longest,
        evaluation_prompts=evaluation_prompts,
        fit=unhindered_fit(recipe.trainer),
        teacher=teacher,
    )
    if plan.refit == "CUDA IPC":
        require_shareable(cluster.variables)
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
    """Chooses how new weights get from the trainer to the generator."""
    trainer, settings = recipe.trainer, recipe.generator
    if not (recipe.steps and recipe.needs_generator):
        return "none"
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
    need = Need(engines * generator.tensor_parallel, generator.tensor_parallel) if recipe.needs_generator else Need(0)
    is_colocated = generator.colocated and recipe.steps > 0
    if is_colocated and need.slots > trainers:
        raise BadInput(
            f"A colocated generator runs on the trainer's {trainers} worker(s), and this one needs {need.slots}. "
            "Raise `trainer.workers`, or set `generator.colocated=false`."
        )
    training = Need(trainers, recipe.trainer.megatron.neighbours) if recipe.steps else Need(0)
    teachers = 0 if recipe.teacher and recipe.teacher.colocated else teacher_workers(recipe)
    request = Request(training, need, is_colocated, cluster.gpus_per_node, cluster.segment_size, teachers)
    for role, own in zip(("trainer", "generator", "teacher"), (*request.needs, Need(teachers)), strict=True):
        if own.slots % request.segment_slots:
            raise BadInput(
                f"The {role}'s {own.slots} GPU(s) are no whole number of segments, which have "
                f"{cluster.segment_size} x {cluster.gpus_per_node} by `cluster.segment_size` and `gpus_per_node`."
            )
    return request


def _shared_out(plan: Plan, gpu: Gpu, roles: Collection[str]) -> Plan:
    """Raises unless the trainer's state fits, and the generator fits in what that leaves between its steps."""
    memory, is_colocated = plan.workload.memory(plan.fit), plan.request.colocated
    if "trainer" in roles:
        if (least := memory.peak - memory.activations) > gpu.free_bytes:
            raise BadInput(
                f"Training needs {least / GB:.1f} GB before any activations, and the {gpu.name} has "
                f"{gpu.free_bytes / GB:.1f} GB free. {_advice(plan)}"
            )
        _require_host_memory(plan)
    if "generator" not in roles:
        return plan
    spare = gpu.free_bytes - (memory.resident + memory.overhead) * is_colocated
    if plan.generator != "vllm":
        require_room_to_generate(plan, spare)
        return plan
    share = engine_bytes(plan, spare, gpu.total_bytes, _advice(plan) * is_colocated) / gpu.total_bytes
    return replace(plan, engine_memory_share=share)


def _require_host_memory(plan: Plan) -> None:
    workers, cluster, available = plan.recipe.trainer.workers, plan.recipe.cluster, plan.hardware.host_bytes
    uses = ["The offloaded optimizer"] * plan.fit.optimizer_offload + ["A checkpoint's copy"] * (
        not plan.saves_in_place
    )
    neighbours = workers if cluster.is_local else min(cluster.gpus_per_node or 1, workers)
    needed = len(uses) * plan.architecture.trained_parameters * STATE_BYTES * neighbours // workers
    if available and needed > available:
        raise BadInput(
            f"{' and '.join(uses).capitalize()} would take {needed / GB:.1f} GB of the host's memory, and that has "
            f"{available / GB:.1f} GB. Set `model.lora`, or use more machines."
        )


def _advice(plan: Plan) -> str:
    recipe = plan.recipe
    if recipe.teacher and recipe.teacher.colocated:
        return "That is what the teacher leaves. Set `teacher.colocated=false`, or raise `trainer.workers`."
    if recipe.trainer.backend == "megatron":
        return "Split the model further under `trainer.megatron`."
    if not plan.fit.optimizer_offload:
        return "Set `trainer.optimizer_offload=true`."
    return "Set `algorithm.kl=0`." if recipe.algorithm.kl and not recipe.model.lora else "Raise `trainer.workers`."
