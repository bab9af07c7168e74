"""Checks that megatron-core can run a model and recipe. Called by the probe, and again by each worker."""

import importlib.util
from collections.abc import Collection
from pathlib import Path

import torch

from checkpoints.model_config import read_config
from gpu.models.megatron.families import Blueprint, unsupported
from gpu.models.megatron.layout import require_divisible
from grpo.config.parallelism import Megatron
from grpo.errors import BadInput, some_of
from grpo.planning.plan import Plan


def generator_split(plan: Plan) -> Megatron:
    """The parallelism of a non-colocated engine. Its tensor-parallel ranks also split the experts."""
    size = plan.recipe.generator.tensor_parallel
    experts = size if plan.architecture.has_experts else 1
    return Megatron(tensor_parallel=size, expert_parallel=experts, sequence_parallel=False)


def require_accepted(folder: Path, plan: Plan, trained: Collection[str], *, is_worker: bool) -> None:
    """`trained` names the tensors in the model's files, if those are at hand."""
    splits = (
        {"trainer.megatron": plan.recipe.trainer.megatron}
        if plan.recipe.trainer.backend == "megatron" and "trainer" in plan.roles
        else {}
    )
    if plan.generator == "megatron" and plan.engines and not plan.shares_weights:
        splits["generator"] = generator_split(plan)
    if not splits:
        return
    blueprint = Blueprint(read_config(folder), trained)
    if trained and (others := set(trained) - {name for rule in blueprint.rules() for name in rule.sources}):
        raise unsupported(f"stores tensors under unusual names ({some_of(others)})")
    layers = zip(blueprint.windows, blueprint.recurrent, strict=True)
    if obstacle := plan.architecture.mixing.why_no_trees:
        raise unsupported(f"cannot be packed, as {obstacle}")
    if {window for window, is_recurrent in layers if not is_recurrent} != plan.architecture.mixing.windows:
        raise unsupported("has sliding windows that its config does not show")
    for section, split in splits.items():
        require_divisible(blueprint, split, section)
    is_on_their_node = is_worker or plan.recipe.cluster.is_local
    if not (is_on_their_node or importlib.util.find_spec("megatron")):
        return
    require_installed()
    from gpu.models.megatron.config import transformer_config

    for split in splits.values():
        transformer_config(blueprint, plan, split)
    if (is_on_their_node or plan.device == "cpu") and _megatrons_device() != plan.device:
        raise BadInput("megatron-core computes only on GPUs. Use `trainer.backend=fsdp` and another generator.")


def require_installed() -> None:
    if importlib.util.find_spec("megatron") is None:
        raise BadInput("The workers' Python lacks megatron-core. Install grpoflow[megatron], on Python 3.12 or later.")


def _megatrons_device() -> str | None:
    try:
        return torch.empty(0, device=torch.cuda.current_device()).device.type
    except (RuntimeError, AssertionError):
        return None
