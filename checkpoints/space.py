"""How much disk a run takes."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from checkpoints.base_model import SourceModel
from checkpoints.publishing.destinations import destination
from checkpoints.publishing.ownership import Claim
from checkpoints.run_folder import RunFolder
from grpo.errors import BadInput, StorageFailed
from grpo.planning.memory import GB, STATE_BYTES
from grpo.planning.plan import Plan

_JOURNAL_BYTES_A_TOKEN = 12


@dataclass(frozen=True)
class Space:
    checkpoint: int
    peak: int
    """With all checkpoints that may be kept, one being written, the model's copies, and a full-length journal."""
    available: int
    """What is free and what the run's checkpoints already take, less a base model that is yet to be converted."""


_LEAST_TEMPORARY_BYTES = 20 * 10**6


def require_space(plan: Plan, source: SourceModel, folder: RunFolder, *, is_rehearsal: bool = False) -> Space:
    """Refuses a folder that cannot be written, or in which the run is sure to get stuck."""
    recipe, model = plan.recipe, plan.published_bytes
    existing = _nearest_existing(folder.path)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"`output`: {existing} is not a folder that can be written to.")
    checkpoint = plan.architecture.trained_parameters * STATE_BYTES + (model if recipe.checkpoint.consolidated else 0)
    saves = -(-recipe.steps // recipe.checkpoint.every)
    least = min(saves, recipe.checkpoint.keep + 1)
    milestones = recipe.steps // recipe.checkpoint.keep_every if recipe.checkpoint.keep_every else 0
    most = min(saves, least + milestones + recipe.data.has_eval)
    tokens = recipe.steps * recipe.rollout.prompts * recipe.group_size * recipe.rollout.max_new_tokens
    held = sum(file.stat().st_size for file in folder.checkpoints.folder.rglob("*") if file.is_file())
    converted = (
        plan.architecture.parameters * (4 if plan.architecture.stored_as_float32 else 2) * source.awaits_conversion
    )
    available = max(shutil.disk_usage(existing).free + held - converted, 0)
    publishes = recipe.publish.enabled and recipe.steps > 0
    to = recipe.publish.to if publishes else None
    shares_disk = bool(to and _nearest_existing(_written_in(to)).stat().st_dev == existing.stat().st_dev)
    published = model * (publishes + shares_disk)
    # `check` is also of use on a machine that lacks the cluster's storage.
    if recipe.cluster.is_local or not is_rehearsal:
        if least * checkpoint > available:
            raise BadInput(
                f"`output`: there is not enough disk space. The run holds {least} checkpoint(s) at once, which take "
                f"{least * checkpoint / GB:.3g} GB, and {existing} has {available / GB:.3g} GB for them. "
                "Free some, lower `checkpoint.keep`, or choose another `output`."
            )
        if to and (lack := destination(to, Claim(owner=""), private=recipe.publish.private).lack_of_space(model)):
            raise BadInput(f"`publish.to`: {lack}")
        kept = min(saves, recipe.checkpoint.keep)  # By then, no checkpoint is being written.
        if (at_the_end := kept * checkpoint + published) > available:
            copy = f", with its copy in {_written_in(to)} for `publish.to`," if to and shares_disk else ""
            raise BadInput(
                f"`output`: there is not enough disk space to publish. {kept} checkpoint(s) and the model{copy} take "
                f"{at_the_end / GB:.3g} GB, and {existing} has {available / GB:.3g} GB for them. "
                "Free some, lower `checkpoint.keep`, or choose another disk."
            )
    return Space(checkpoint, most * checkpoint + published + tokens * _JOURNAL_BYTES_A_TOKEN, available)


def _written_in(to: str) -> Path:
    """An upload is put together in TMPDIR."""
    return Path(tempfile.gettempdir()) if to.startswith("hf://") else Path(to).resolve().parent


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def require_room_for_temporary_files() -> None:
    """Ray's logs and sockets go there, and so does the database of an embedded Prefect server."""
    advice = "Free some, or set TMPDIR to a folder that has more."
    try:
        # Python's own choice would pass over a full folder for the working folder, without a word.
        free = shutil.disk_usage(folder := os.environ.get("TMPDIR") or "/tmp").free
    except OSError as error:
        raise StorageFailed(f"The folder for temporary files cannot be used: {error}. Set TMPDIR.") from None
    if free < _LEAST_TEMPORARY_BYTES:
        raise StorageFailed(
            f"{folder} has {free / 10**6:.0f} MB free, and a run needs {_LEAST_TEMPORARY_BYTES // 10**6} MB "
            f"for temporary files. {advice}"
        )
