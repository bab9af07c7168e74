"""How much of a GPU the generator needs, and vLLM's share of it."""

from typing import TYPE_CHECKING

from grpo.algorithm.rollouts import STEPS_BETWEEN_PAUSES
from grpo.errors import BadInput
from grpo.planning.memory import GB, value_bytes

if TYPE_CHECKING:
    from grpo.planning.plan import Plan

_ENGINE_PASS_TOKENS = 16384  # The most that vLLM reads in one pass, by default.
_ENGINE_BUFFERS = 2 * GB  # Its sampler, its input buffers, and the CUDA graphs that count towards its share.
_ENGINE_SLACK = 2 * GB  # Added if there is room, since any error in these estimates shrinks vLLM's KV cache.
_ENGINE_MARGIN = 2 * GB  # Beyond vLLM's share: its CUDA graphs, and what the allocators lose to gaps.
_MEMORY_ARGUMENTS = ("gpu_memory_utilization", "kv_cache_memory_bytes")
_WIDER = "Raise `generator.tensor_parallel`."


def engine_bytes(plan: "Plan", spare: int, total: int, advice: str) -> float:
    """What vLLM is given on each of its GPUs. `advice` says how the trainer could leave more than `spare`."""
    model, ranks, chosen = plan.architecture, plan.recipe.generator.tensor_parallel, plan.recipe.generator.vllm
    fixed = model.parameters * value_bytes(plan.dtype) // ranks + _pass_bytes(plan, ranks) + _ENGINE_BUFFERS
    one_row = _cache_of_a_row(plan, ranks)
    spare -= _ENGINE_MARGIN + _bucket_bytes(plan)
    needed = fixed + (_number(chosen.get("kv_cache_memory_bytes")) or one_row)
    if share := _number(chosen.get("gpu_memory_utilization")):
        needed = max(needed, share * total)
    if needed > spare:
        asked = [f"`generator.vllm.{key}`" for key in _MEMORY_ARGUMENTS if key in chosen]
        raise BadInput(
            f"vLLM needs {needed / GB:.1f} GB, and {spare / GB:.1f} GB of the GPU are left for it. "
            + (f"Lower or remove {' and '.join(asked)}." if asked else f"{_WIDER} {advice}".strip())
        )
    if share:
        return share * total
    wanted = max(fixed + one_row * _rows_of_an_engine(plan) + _ENGINE_SLACK, needed)
    # Recurrent layers keep a state for each sequence, of a size that only vLLM knows.
    return min(wanted, spare) if model.mixing.is_plain_attention else spare


def require_room_to_generate(plan: "Plan", spare: int) -> None:
    """For the backends other than vLLM. Megatron allocates a whole batch's KV cache; torch needs one row's."""
    recipe, split = plan.recipe, plan.recipe.trainer.megatron
    ranks, stages = (split.tensor_parallel, split.pipeline_parallel) if plan.shares_weights else (plan.engine_size, 1)
    rows = min(
        recipe.generator.max_batch,
        plan.evaluation_prompts * recipe.evaluate.samples
        if not recipe.steps
        else _groups_at_once(plan) * recipe.rollout.group,
    )
    cache = (rows if plan.generator == "megatron" else 1) * _cache_of_a_row(plan, ranks) // stages
    if recipe.rollout.partial:  # A completion that has just begun is padded to one that has nearly ended.
        cache += cache * min(recipe.rollout.max_new_tokens, STEPS_BETWEEN_PAUSES) // plan.longest_sequence
    weights = 0 if plan.shares_weights else plan.architecture.parameters * value_bytes(plan.dtype) // ranks
    if weights + cache > spare:
        by_backend = {"megatron": _WIDER if weights > spare else "Lower `generator.max_batch`, or use vLLM."}
        raise BadInput(
            f"The {plan.generator} generator needs {(weights + cache) / GB:.1f} GB a GPU, and {spare / GB:.1f} GB are "
            f"left for it. {by_backend.get(plan.generator, 'Use vLLM.')}"
        )


def _pass_bytes(plan: "Plan", ranks: int) -> int:
    """The activations of one layer, and the copies of a token that its experts get."""
    model, tokens = plan.architecture, plan.recipe.generator.max_batch * plan.longest_sequence
    values = 3 * model.mlp_width // ranks + (6 + 2 * model.experts_per_token) * model.width
    return min(tokens, _ENGINE_PASS_TOKENS) * values * value_bytes(plan.dtype)


def _cache_of_a_row(plan: "Plan", ranks: int) -> int:
    """KV cache bytes of one sequence on one rank. Ranks split the KV heads, but each holds at least one."""
    model = plan.architecture
    whole = plan.longest_sequence * model.cache_values_per_token * value_bytes(plan.dtype)
    return whole // min(ranks, model.key_heads)


def _rows_of_an_engine(plan: "Plan") -> int:
    """The most sequences that one engine decodes at once, in a step or in an evaluation."""
    recipe, engines = plan.recipe, plan.request.generator.slots // plan.request.generator.group
    batches = [(_groups_at_once(plan), recipe.rollout.group)]
    if recipe.data.has_eval:
        batches.append((plan.evaluation_prompts, recipe.evaluate.samples))
    return min(max(-(-prompts // engines) * copies for prompts, copies in batches), recipe.generator.max_batch)


def _groups_at_once(plan: "Plan") -> int:
    """In all engines together."""
    rollout = plan.recipe.rollout
    if rollout.partial:
        return rollout.prompts + plan.engines
    return rollout.prompts * (1 if plan.decodes_in_waves else max(rollout.staleness, 1))


def _bucket_bytes(plan: "Plan") -> int:
    """The refit's bucket grows to the largest tensor, which a sharded trainer also has to gather."""
    model = plan.architecture
    largest = model.vocabulary * model.width * value_bytes(plan.dtype)
    return max(int(plan.recipe.generator.bucket_megabytes * 10**6), largest) + largest * (
        plan.recipe.trainer.workers > 1
    )


def _number(value: object) -> float:
    """0 for anything but a number. The check of `generator.vllm` reports wrong types."""
    return value if isinstance(value, int | float) else 0
