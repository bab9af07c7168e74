"""Checks `trainer.megatron.overrides`, since `TransformerConfig` would silently accept fields with no effect."""

import dataclasses
import re
import typing
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import PydanticSchemaGenerationError, TypeAdapter, ValidationError

from gpu.models.megatron.families import Blueprint
from grpo.errors import BadInput, suggestion

# The first pattern that matches a whole name gives the reason to refuse it.
_REFUSED = {
    r"(tensor|pipeline|expert)_model_parallel_size|context_parallel_size|sequence_parallel|gdn_kernel_backend": (
        "has a setting of its own under `trainer.megatron`"
    ),
    r"bf16|fp16|(params|pipeline|autocast)_dtype|enable_autocast|fp32_residual_.*": "follows from `model.dtype`",
    r"(hidden|attention)_dropout|moe_(aux_loss_coeff|z_loss_coeff|input_jitter_eps|token_drop.*|.*capacity.*)"
    r"|moe_router_(load_balancing_type|force_.*|enable_expert_bias|bias_.*|quantile_.*|qb_.*)|.*per_token_loss": (
        "would make the gradient depend on chance or on how a step is split"
    ),
    r"softmax_.*|attn_logit_.*|window_.*|rotary_.*|no_rope_freq|mrope_.*|(use_)?mup(_.*)?|qk_(l2_norm|clip.*)|glu_.*"
    r"|activation_func.*|apply_(residual|query_key)_.*|multi_latent_attention|experimental_attention_.*|num_moe_experts"
    r"|moe_router_(topk.*|num_groups|group_topk|score_function)|moe_(latent|shortcut|num_hash|use_norm|apply_probs).*"
    r"|.*interleave.*|is_hybrid_model|hetere?ogene?ous_.*|wide_residual|enable_mhc_.*": (
        "would make it another model than the one in `model.name`"
    ),
    r"virtual_.*|.*_vp_stage|overlap_p2p_.*|.*gtp_.*|.*_num_(weight|sequence)_shards|expert_tensor_.*|.*_cp_(mode|layout)"
    r"|cp_comm_type|(hierarchical|dynamic|min_dynamic)_context_.*|max_seq.*|.*_pack(ing|ed)_.*|variable_seq_lengths"
    r"|.*wgrad.*|overlap_moe_.*|ep_overlap_.*|num_microbatches_.*|use_ring_.*": (
        "asks for a way of splitting the work that this backend does not have"
    ),
    r".*fp[48].*|.*_in_bf16|first_last_layers_bf16|tp_only_amax_red|.*quant.*|.*kitchen.*|tp_comm_.*|.*(^|_)te_.*"
    r"|.*transformer_(engine|impl).*|rmsnorm_impl|.*cpu_offloading.*|.*offload.*|.*grouped.*|moe_(permute|router.*)_fusion.*"
    r"|apply_rope_fusion|.*fused_.*|gradient_accumulation_fusion|(persist|memory_efficient)_layer_norm|symmetric_ar_type"
    r"|batch_invariant_.*|.*cuda_graph.*|disable_parameter_transpose_cache|gdn_gated_output_norm_fusion"
    r"|moe_(paged|megakernel|.*deepep|flex|hybridep|ncclep|dispatch_fwd|combine_bwd|virtual|ep_invariant).*": (
        "is for Transformer Engine's layers or other kernels that this backend does not build"
    ),
    r".*(mamba|mtp|dsa|csa|mhc|gdp|hash_moe|residual_stream)(_.*)?|.*attention_(backend|version)|attention_softmax_.*"
    r"|masked_softmax_fusion|log_max_.*|cross_entropy_.*|.*init_m.*|.*_initialization|.*inference.*|flash_decode"
    r"|.*_func|timers|barrier_with_L1_time|moe_(per_layer_logging|.*_muon|.*_replay)"
    r"|gdn_conv_pad_alignment|disable_bf16_.*|.*_comm_backend|.*_for_prefill|test_mode|high_priority_.*": (
        "would do nothing here"
    ),
}


def checked_overrides(config_class: type, given: Mapping[str, Any], blueprint: Blueprint) -> dict[str, Any]:
    has_recurrence, has_experts = any(blueprint.recurrent), any(blueprint.sparse)
    refused = {
        r"(gdn|linear)_.*|deterministic_mode": None
        if has_recurrence
        else "is for Gated DeltaNet layers, which the model lacks",
        r"moe_.*": None if has_experts else "is for experts, which the model lacks",
        r"moe_shared_expert_.*": None if blueprint.family.hybrid else "is for shared experts, which the model lacks",
        "|".join(blueprint.fields()): "comes from the model's config.json",
    } | _REFUSED
    checked = {}
    for name, value in given.items():
        setting = f"trainer.megatron.overrides.{name}"
        require_field(config_class, name, setting)
        for pattern, reason in refused.items():
            if reason and re.fullmatch(pattern, name):
                raise BadInput(f"`{setting}` {reason}.")
        checked[name] = typed_value(config_class, name, value, setting)
    return checked


def require_field(config_class: type, name: str, setting: str) -> None:
    names: Collection[str] = [field.name for field in dataclasses.fields(config_class) if field.init]
    if name not in names:
        raise BadInput(f"`{setting}`: the installed megatron-core has no such field.{suggestion(name, names)}")


def typed_value(config_class: type, name: str, value: Any, setting: str) -> Any:
    kind = typing.get_type_hints(config_class)[name]
    try:
        return TypeAdapter(kind, config={"arbitrary_types_allowed": True}).validate_python(value, strict=True)
    except ValidationError as error:
        raise BadInput(f"`{setting}`: megatron-core does not know {value!r}. {error.errors()[0]['msg']}.") from None
    except PydanticSchemaGenerationError:
        raise BadInput(f"`{setting}` takes a Python object, which a recipe cannot give.") from None
