"""How much of an allocation's time the next steps need."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo.planning.memory import STATE_BYTES
from grpo.planning.plan import Plan

_RECENT_STEPS = 10
_CAUTION = 1.5
# Until a save has been timed, a node is taken to write at a pace that even a busy file server keeps up.
_BYTES_A_SECOND = 200e6


def seconds_needed(
    plan: Plan,
    metrics: Sequence[Mapping[str, Any]],
    steps: int,
    evaluates: bool,
    slowest_save: float | None,
    is_saving: bool,
) -> float:
    """For that many steps, an evaluation if they have one, the save under way, and a last save."""
    # From the stages, as `time/step` also holds recoveries and waits in the queue.
    stages = ("generate", "score", "teach", "train", "refit", "checkpoint")
    step = max(sum(line.get(f"time/{stage}", 0) for stage in stages) for line in metrics[-_RECENT_STEPS:])
    evaluation = next((line["time/evaluate"] for line in reversed(metrics) if "time/evaluate" in line), 0) * evaluates
    save = _estimated_save_seconds(plan) if slowest_save is None else slowest_save
    return float(
        _CAUTION * (steps * step + evaluation + save * (1 + is_saving)) + plan.recipe.cluster.slurm.spare_seconds
    )


def _estimated_save_seconds(plan: Plan) -> float:
    """The nodes share the training state between them. One alone writes a consolidated checkpoint's model."""
    nodes = -(-plan.recipe.trainer.workers // (plan.recipe.cluster.gpus_per_node or 1))
    share = plan.architecture.trained_parameters * STATE_BYTES / nodes
    return (share + plan.published_bytes * plan.recipe.checkpoint.consolidated) / _BYTES_A_SECOND
