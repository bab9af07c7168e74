"""How much disk a run takes."""

import os
import shutil
from dataclasses import dataclass

from checkpoints.run_folder import RunFolder
from grpo.errors import BadInput
from grpo.memory import GB, STATE_BYTES
from grpo.plan import Plan

_JOURNAL_BYTES_A_TOKEN = 12


@dataclass(frozen=True)
class Space:
    checkpoint: int
    peak: int
    """With all checkpoints that may be kept, one being written, the model, and a journal of full-length replies."""
    available: int
    """What is free, and what the run's checkpoints already take."""


def require_space(plan: Plan, folder: RunFolder, *, is_rehearsal: bool = False) -> Space:
    """Refuses a folder that cannot be written, or in which the run is sure to get stuck."""
    recipe, parameters = plan.recipe, plan.architecture.parameters
    existing = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"`output`: {existing} is not a folder that can be written to.")
    wide = recipe.publish.dtype == "float32" or (
        recipe.publish.dtype == "source" and plan.architecture.stored_as_float32
    )
    model = plan.architecture.adapter_parameters * 4 if recipe.publish.adapter else parameters * (4 if wide else 2)
    checkpoint = plan.architecture.trained_parameters * STATE_BYTES + (model if recipe.checkpoint.consolidated else 0)
    saves = -(-recipe.steps // recipe.checkpoint.every)
    least = min(saves, recipe.checkpoint.keep + 1)
    milestones = recipe.steps // recipe.checkpoint.keep_every if recipe.checkpoint.keep_every else 0
    most = min(saves, least + milestones + recipe.data.has_eval)
    tokens = recipe.steps * recipe.rollout.prompts * recipe.rollout.group * recipe.rollout.max_new_tokens
    held = sum(file.stat().st_size for file in folder.checkpoints.folder.rglob("*") if file.is_file())
    available = shutil.disk_usage(existing).free + held
    # `check` is also of use on a machine that lacks the cluster's storage.
    if least * checkpoint > available and (recipe.cluster.is_local or not is_rehearsal):
        raise BadInput(
            f"`output`: there is not enough disk space. The run holds {least} checkpoint(s) at once, which take "
            f"{least * checkpoint / GB:.3g} GB, and {existing} has {available / GB:.3g} GB for them. "
            "Free some, lower `checkpoint.keep`, or choose another `output`."
        )
    peak = most * checkpoint + model * recipe.publish.enabled + tokens * _JOURNAL_BYTES_A_TOKEN
    return Space(checkpoint, peak, available)
