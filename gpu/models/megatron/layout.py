"""Whether a model can be split as the recipe asks. It needs no megatron-core."""

from gpu.models.megatron.families import Blueprint
from grpo.config.parallelism import Megatron
from grpo.errors import BadInput


def require_divisible(blueprint: Blueprint, split: Megatron, section: str) -> None:
    """`section` is the part of the recipe that `split` comes from."""
    config, tensor, context = blueprint.config, split.tensor_parallel, split.context_parallel
    by_tensor, by_both = f"`{section}.tensor_parallel`", f"`{section}.tensor_parallel` x `context_parallel`"
    by_both = by_both if context > 1 else by_tensor
    counts = [
        ("attention heads", config.num_attention_heads, tensor * context, by_both),
        ("tokens in its vocabulary", config.vocab_size, tensor, by_tensor),
    ]
    if tensor % config.num_key_value_heads:  # Otherwise the ranks share KV heads.
        counts.append(("key heads", config.num_key_value_heads, tensor, by_tensor))
    else:
        counts.append(("rows of keys", config.num_key_value_heads * blueprint.head_size, tensor, by_tensor))
    if not all(blueprint.sparse):
        counts.append(("MLP channels", config.intermediate_size, tensor, by_tensor))
    if any(blueprint.sparse):
        by_experts = by_tensor if section == "generator" else f"`{section}.expert_parallel`"
        counts.append(("experts", config.num_experts, split.expert_parallel, by_experts))
    if blueprint.has_shared_expert:
        counts.append(("shared expert channels", config.shared_expert_intermediate_size, tensor, by_tensor))
    if any(blueprint.recurrent):
        counts.append(("Gated DeltaNet key heads", config.linear_num_key_heads, tensor * context, by_both))
    for what, count, parts, setting in counts:
        if count % parts:
            raise BadInput(f"The model's {count} {what} cannot be split {parts} ways, as {setting} asks.")
    has_experts, layers = any(blueprint.sparse), config.num_hidden_layers
    for message, found in {
        f"pipeline_parallel` is above the model's {layers} layers": split.pipeline_parallel > layers,
        "expert_parallel` is set, but the model has no experts": split.expert_parallel > 1 and not has_experts,
        "freeze_router` is set, but the model has no experts": split.freeze_router and not has_experts,
        "gdn_kernel_backend` is set, but the model has no Gated DeltaNet layers": (
            split.gdn_kernel_backend and not any(blueprint.recurrent)
        ),
        "sequence_parallel` must be on to train experts with `tensor_parallel`": (
            has_experts and tensor > 1 and not split.splits_sequence and section != "generator"
        ),
    }.items():
        if found:
            raise BadInput(f"`{section}.{message}.")


def outer_stages(layers: int, stages: int) -> tuple[int, int]:
    """Layer counts of the first and last stage, which also hold embeddings. The middle stages must be equal."""
    between = -(-layers // stages)
    if layers - between * (stages - 2) < 2:
        between -= 1
    rest = layers - between * (stages - 2)
    return rest - rest // 2, rest // 2
