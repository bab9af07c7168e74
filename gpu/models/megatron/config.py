"""The `TransformerConfig` that follows from a model and a recipe."""

import dataclasses
import importlib.util
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from gpu.models.megatron.families import Blueprint
from gpu.models.megatron.layout import outer_stages
from gpu.models.megatron.overrides import checked_overrides, require_field, typed_value
from grpo.config.parallelism import Megatron
from grpo.errors import BadInput
from grpo.planning.plan import Plan

_FIXED = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_router_load_balancing_type": "none",
    "calculate_per_token_loss": True,  # So that Megatron sums gradients and divides by nothing.
    "variable_seq_lengths": True,
    "perform_initialization": False,
    "transformer_impl": "local",
    "moe_grouped_gemm": False,
}
_RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_STAGE_FIELDS = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")


def transformer_config(blueprint: Blueprint, plan: Plan, split: Megatron) -> TransformerConfig:
    dtype, overrides = getattr(torch, plan.dtype), checked_overrides(TransformerConfig, split.overrides, blueprint)
    fields: dict[str, Any] = blueprint.fields() | _FIXED
    fields |= {
        "bf16": plan.dtype == "bfloat16",
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "tensor_model_parallel_size": split.tensor_parallel,
        "sequence_parallel": split.splits_sequence,
        "pipeline_model_parallel_size": split.pipeline_parallel,
        "context_parallel_size": split.context_parallel,
        "expert_model_parallel_size": split.expert_parallel,
        "expert_tensor_parallel_size": 1,
    }
    if plan.fit.activation_checkpointing:
        if clashing := overrides.keys() & _RECOMPUTED.keys():
            raise BadInput(f"`trainer.megatron.overrides.{min(clashing)}` clashes with `activation_checkpointing`.")
        fields |= _RECOMPUTED
    _require_effect(overrides, fields | overrides, blueprint)
    if fields["num_layers"] % split.pipeline_parallel and not any(map(_divides_stages, overrides)):
        fields |= zip(_STAGE_FIELDS, outer_stages(fields["num_layers"], split.pipeline_parallel), strict=True)
    if kernels := split.gdn_kernel_backend:
        name, setting = "gdn_kernel_backend", "trainer.megatron.gdn_kernel_backend"
        require_field(TransformerConfig, name, setting)
        fields[name] = typed_value(TransformerConfig, name, kernels, setting)
    try:
        config = TransformerConfig(**fields | overrides)
    except (ValueError, AssertionError, ImportError, NotImplementedError) as error:
        raise BadInput(f"megatron-core refuses these settings: {error}") from None
    for name, value in overrides.items():
        if getattr(config, name) != value and isinstance(getattr(config, name), type(value)):
            raise BadInput(f"`trainer.megatron.overrides.{name}`: megatron-core makes it {getattr(config, name)!r}.")
    if config.virtual_pipeline_model_parallel_size:
        raise BadInput("`trainer.megatron.overrides` asks for more stages than `pipeline_parallel`.")
    if config.mlp_chunks_for_training > 1 and split.expert_parallel > 1:
        raise BadInput("With `mlp_chunks_for_training`, expert-parallel ranks whose passes differ in size would hang.")
    recomputes_late = "moe" in (overrides.get("recompute_modules") or ()) and split.pipeline_parallel > 1
    if plan.recipe.rollout.router_replay and (recomputes_late or config.mlp_chunks_for_training > 1):
        what = "`recompute_modules: [moe]` in a pipeline" if recomputes_late else "`mlp_chunks_for_training`"
        raise BadInput(f"`rollout.router_replay` cannot follow its tokens through {what}.")
    if any(blueprint.recurrent):
        _require_kernels(config)
    return config


def in_force(config: TransformerConfig, split: Megatron) -> dict[str, Any]:
    """For run.json: the fields that were asked for or differ from Megatron's defaults, and the kernels."""
    wanted = {*split.overrides, *(["gdn_kernel_backend"] if config.experimental_attention_variant else [])}
    return {
        field.name: value if isinstance(value, bool | int | float | str | list | None) else str(value)
        for field in dataclasses.fields(config)
        if not callable(value := getattr(config, field.name)) and (field.name in wanted or value != field.default)
    }


def _divides_stages(name: str) -> bool:
    return name in (*_STAGE_FIELDS, "pipeline_model_parallel_layout") or name.endswith("_in_pipeline_split")


def _require_effect(overrides: dict[str, Any], fields: dict[str, Any], blueprint: Blueprint) -> None:
    """Megatron reads some fields only when others are set."""
    granularity, has_stages = fields.get("recompute_granularity"), fields["pipeline_model_parallel_size"] > 1
    for name in overrides:
        for needed, is_idle in {
            "`trainer.megatron.pipeline_parallel`": ("pipeline" in name or "p2p" in name) and not has_stages,
            "sequence parallelism": name.startswith("clone_scatter") and not fields["sequence_parallel"],
            "`recompute_granularity: selective`": name == "recompute_modules" and granularity != "selective",
            "`recompute_granularity: full`": (
                name in ("recompute_method", "recompute_num_layers", "distribute_saved_activations")
                and granularity != "full"
            ),
        }.items():
            if is_idle:
                raise BadInput(f"`trainer.megatron.overrides.{name}` does nothing without {needed}.")
    parts = {"core_attn": True, "layernorm": True, "mlp": not all(blueprint.sparse), "moe": any(blueprint.sparse)}
    parts |= {"shared_experts": blueprint.has_shared_expert, "gdn": any(blueprint.recurrent)}
    parts["gdn_norm_out"] = parts["gdn"]
    if absent := [name for name in overrides.get("recompute_modules") or () if not parts.get(name)]:
        raise BadInput(f"`trainer.megatron.overrides.recompute_modules`: this model has no {absent[0]} to recompute.")
    if fields.get("moe_token_dispatcher_type", "alltoall") != "alltoall":
        raise BadInput("`trainer.megatron.overrides.moe_token_dispatcher_type`: only alltoall takes uneven passes.")


def _require_kernels(config: TransformerConfig) -> None:
    from megatron.core.ssm.gated_delta_net import common, gdn

    kernels = config.gdn_kernel_backend
    is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    for missing, is_missing in {
        "flash-linear-attention, with any `gdn_kernel_backend`": not common.HAVE_FLA,
        "Transformer Engine with its GDN kernels, for `gdn_kernel_backend: transformer_engine`": (
            kernels == "transformer_engine" and not gdn.HAVE_TE_GDN
        ),
        "causal-conv1d, for `gdn_pre_gated_delta_rule_fusion`": (
            config.gdn_pre_gated_delta_rule_fusion and not importlib.util.find_spec("causal_conv1d")
        ),
        "tilelang on this GPU, for `gdn_kernel_backend: fla`": (
            kernels == "fla" and is_hopper and not importlib.util.find_spec("tilelang")
        ),
    }.items():
        if is_missing:
            raise BadInput(f"Megatron's Gated DeltaNet layers need {missing}. It is not installed.")
