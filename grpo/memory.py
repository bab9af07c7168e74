"""How much GPU memory a recipe takes. Weights and optimizer state are counted, and activations are estimated."""

from collections.abc import Iterator
from dataclasses import dataclass

from grpo.architecture import Architecture
from grpo.recipe import ComputeDtype, Recipe

GB = 10**9
LOGITS_IN_A_CHUNK = 2**29
_GPU_OVERHEAD = 2 * GB  # The CUDA contexts of trainer and generator.
_NCCL_OVERHEAD = GB  # For the communicators of each kind of model parallelism.
_BYTES_A_LOGIT = 12  # In the compute type and in fp32, and the gradient of each.


@dataclass(frozen=True)
class Memory:
    resident: int
    """What the trainer holds between its steps."""
    gradient: int
    activations: int

    @property
    def peak(self) -> int:
        return self.resident + self.gradient + self.activations


def value_bytes(dtype: ComputeDtype) -> int:
    return 2 if dtype == "bfloat16" else 4


def training_memory(recipe: Recipe, model: Architecture, dtype: ComputeDtype, longest_sequence: int) -> Memory:
    trainer, size, split = recipe.trainer, value_bytes(dtype), recipe.trainer.megatron
    passes = size * (2 if recipe.algorithm.kl and not recipe.model.lora else 1)
    state = 0 if trainer.optimizer_offload else 12 if dtype == "bfloat16" else 8
    groups = -(-recipe.rollout.prompts // (recipe.algorithm.updates * trainer.replicas))
    an_update = groups * recipe.rollout.group * longest_sequence
    tokens = min(max(trainer.microbatch_tokens, longest_sequence), an_update)
    # For the backward pass, a layer keeps about ten vectors of the model's width and four of its MLP's, for each token.
    layer = 10 * model.width + 4 * model.mlp_width
    kept = model.layers * model.width + layer if trainer.activation_checkpointing else model.layers * layer
    logits = min(LOGITS_IN_A_CHUNK, max(tokens // 4, 1) * model.vocabulary) * _BYTES_A_LOGIT
    share = model.parameters // trainer.workers
    if trainer.backend == "megatron":
        # Data-parallel ranks share only the optimizer's state. The first stage has a pass under way for every stage.
        dense, experts = model.parameters - model.expert_parameters, model.expert_parameters
        held = (dense // split.tensor_parallel + experts // split.expert_parallel) // split.pipeline_parallel
        passing = tokens * kept * size // (split.tensor_parallel * split.context_parallel) + logits
    else:
        # A sharded model has its embeddings and two layers whole, each with a gradient in two types.
        whole = 2 * (model.vocabulary * model.width + model.parameters // model.layers) if trainer.workers > 1 else 0
        held, passing = share, tokens * kept * size + logits + min(whole, model.parameters) * (2 * size + 4)
    ways = (split.tensor_parallel, split.context_parallel, split.pipeline_parallel, split.expert_parallel)
    overhead = _GPU_OVERHEAD + _NCCL_OVERHEAD * sum(count > 1 for count in ways)
    trained = model.trained_parameters / model.parameters
    return Memory(held * passes + int(share * trained) * state + overhead, int(held * trained) * 4, passing)


def settings_that_fit(
    recipe: Recipe, model: Architecture, dtype: ComputeDtype, longest_sequence: int, available: int
) -> list[str] | None:
    """The overrides, cheapest first, with which training fits. None if there are none."""
    for changes in _savings(recipe, longest_sequence):
        changed = recipe.model_copy(update={"trainer": recipe.trainer.model_copy(update=changes)})
        if training_memory(changed, model, dtype, longest_sequence).peak <= available:
            new = {key: value for key, value in changes.items() if value != getattr(recipe.trainer, key)}
            return [f"trainer.{key}={str(value).lower()}" for key, value in new.items()]
    return None


def _savings(recipe: Recipe, longest_sequence: int) -> Iterator[dict[str, object]]:
    offload, recompute = {"optimizer_offload": True}, {"activation_checkpointing": True}
    for switches in ({}, recompute, *([offload, offload | recompute] if recipe.trainer.backend == "fsdp" else [])):
        tokens = recipe.trainer.microbatch_tokens
        yield {**switches}
        while (tokens := tokens // 2) >= max(longest_sequence, 1024):
            yield {**switches, "microbatch_tokens": tokens}
