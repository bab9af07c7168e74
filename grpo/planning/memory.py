"""Estimates the GPU memory of training. The tests compare the estimate with torch's allocator."""

from dataclasses import dataclass

from grpo.config.recipe import ComputeDtype, Recipe
from grpo.planning.architecture import Architecture

GB = 10**9
LOGITS_IN_A_CHUNK = 2**29
STATE_BYTES = 12
"""An fp32 master weight and AdamW's two moments."""
_CONTEXTS = 2 * GB  # The CUDA contexts of trainer and generator.
_NCCL_BUFFERS = GB  # For the communicators of each kind of parallelism.


@dataclass(frozen=True)
class Fit:
    """The resolved values of the trainer's settings that trade speed for memory."""

    microbatch_tokens: int
    activation_checkpointing: bool
    optimizer_offload: bool


@dataclass(frozen=True)
class Memory:
    """In bytes, on one GPU."""

    resident: int
    """Weights and optimizer state, which the trainer also holds between its steps."""
    gradient: int
    activations: int
    overhead: int
    """What torch's allocator does not see."""

    @property
    def peak(self) -> int:
        return self.resident + self.gradient + self.activations + self.overhead


@dataclass(frozen=True)
class Workload:
    """What decides the memory, apart from the `Fit`."""

    recipe: Recipe
    model: Architecture
    dtype: ComputeDtype
    longest_sequence: int

    def memory(self, fit: Fit) -> Memory:
        recipe, model, size, split = self.recipe, self.model, value_bytes(self.dtype), self.recipe.trainer.megatron
        share = held = model.parameters // recipe.trainer.workers
        if recipe.trainer.backend == "megatron":  # Its data-parallel ranks share only the optimizer's state.
            dense, experts = model.parameters - model.expert_parameters, model.expert_parameters
            held = (dense // split.tensor_parallel + experts // split.expert_parallel) // split.pipeline_parallel
        copies = 2 if recipe.algorithm.kl and not recipe.model.lora else 1
        # An fp32 weight is its own master.
        state = 0 if fit.optimizer_offload else STATE_BYTES - 4 * (self.dtype == "float32")
        trained = model.trained_parameters / model.parameters
        ways = (split.tensor_parallel, split.context_parallel, split.pipeline_parallel, split.expert_parallel)
        overhead = _CONTEXTS + _NCCL_BUFFERS * sum(count > 1 for count in (*ways, recipe.trainer.replicas))
        resident = held * size * copies + int(share * trained) * state
        return Memory(resident, int(held * trained) * 4, self._activations(fit), overhead)

    def _activations(self, fit: Fit) -> int:
        recipe, model, size, split = self.recipe, self.model, value_bytes(self.dtype), self.recipe.trainer.megatron
        groups = -(-recipe.rollout.prompts // (recipe.algorithm.updates * recipe.trainer.replicas))
        an_update = groups * recipe.group_size * self.longest_sequence
        # A sequence that is longer than the micro-batch gets a pass of its own, with up to a quarter of padding.
        is_longer = self.longest_sequence > fit.microbatch_tokens
        tokens = self.longest_sequence * 5 // 4 if is_longer else min(fit.microbatch_tokens, an_update)
        recomputes = fit.activation_checkpointing or split.overrides.get("recompute_method") == "uniform"
        # A pipeline's first stage has a pass under way for every stage, so it holds as much as the whole model would.
        own_tokens = tokens // (split.tensor_parallel * split.context_parallel)
        layer = own_tokens * self._kept_by_a_layer() * size
        kept = model.layers * (own_tokens * model.width * size if recomputes else layer)
        trained = 0 if recipe.model.lora else 1 / split.tensor_parallel
        # The peak comes in the backward pass of the output layer, or else of the last layer before it.
        logits = min(
            LOGITS_IN_A_CHUNK, max(fit.microbatch_tokens // 4, 1) * model.vocabulary, tokens * model.vocabulary
        )
        in_head = (
            logits // split.tensor_parallel * self._bytes_a_logit() + trained * model.vocabulary * model.width * size
        )
        in_layer = layer * (0.5 + recomputes) + trained * model.layer_parameters * size / split.expert_parallel
        return int(kept + max(in_head, in_layer) + 4 * tokens * model.width * size + self._gathered())

    def _kept_by_a_layer(self) -> int:
        """Values for each token that the backward pass needs. An fp32 value in a bfloat16 model counts twice."""
        model, experts = self.model, self.model.experts_per_token
        # Besides each norm's output: how many vectors a norm, an MLP and each of a token's experts keep.
        if self.recipe.trainer.backend == "megatron":
            norm, mlp, routing = 1, 5 + bool(experts), 1
        elif compiles_layers(self.recipe, model):
            norm, mlp, routing = 1, 3, 0
        else:
            norm, mlp, routing = 3 if self.dtype == "bfloat16" else 2, 4, 2
        heads = (model.query_heads + model.key_heads) * model.head_size
        attention = (2 + norm * model.normalises_heads) * heads
        return (2 * (norm + 1) + routing * experts) * model.width + attention + mlp * model.mlp_width

    def _bytes_a_logit(self) -> int:
        """Compiled, only the logits and their gradient exist. Otherwise there are fp32 copies of both and a softmax."""
        return 2 * value_bytes(self.dtype) if compiles_head(self.recipe) else 12

    def _gathered(self) -> int:
        """Bytes that FSDP2 holds unsharded: the embeddings and two layers, with their gradients before reduction."""
        model, trainer = self.model, self.recipe.trainer
        if trainer.backend != "fsdp" or trainer.workers == 1:
            return 0
        outside_layers = model.parameters - model.layers * model.layer_parameters
        return (outside_layers + 2 * model.layer_parameters) * 2 * value_bytes(self.dtype)


def value_bytes(dtype: ComputeDtype) -> int:
    return 2 if dtype == "bfloat16" else 4


def compiles_layers(recipe: Recipe, model: Architecture) -> bool:
    """Whether layers are compiled on a GPU. Not with experts, recurrence or unpacked sequences, whose shapes vary."""
    fixed_shapes = not (model.has_experts or model.mixing.is_recurrent or model.mixing.why_no_trees)
    return recipe.trainer.backend == "fsdp" and recipe.trainer.compile and fixed_shapes


def compiles_head(recipe: Recipe) -> bool:
    """Whether the output layer is compiled on a GPU."""
    truncates = bool(recipe.rollout.top_k) or recipe.rollout.top_p < 1
    return recipe.trainer.compile and not truncates and recipe.trainer.megatron.tensor_parallel == 1
