"""Finds the model in what the user names: a run, a checkpoint, a NeMo RL checkpoint or a Hugging Face folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from checkpoints.choice import chosen_step, no_such_checkpoint
from checkpoints.files import verify_files
from checkpoints.history import evaluations_of
from checkpoints.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    companion_files,
    is_adapter,
)
from checkpoints.publishing.card import converted_card
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.nemo_checkpoint import from_nemo, nemo_policy_folder
from checkpoints.publishing.own_checkpoint import from_checkpoint
from checkpoints.publishing.publishable import Publishable
from checkpoints.publishing.receipt import read_receipt
from checkpoints.run_folder import RunFolder, run_holding
from checkpoints.safetensors_index import SINGLE_FILE
from checkpoints.store import Manifest, is_checkpoint, read_manifest, verify_checkpoint
from checkpoints.tensor_files import SafetensorsFolder
from grpo.errors import BadInput, Damaged


def find_model(
    path: Path, checkpoint: str | None = None, *, adapter: bool = False, metric: str | None = None
) -> Publishable:
    """`checkpoint` picks among a run's: `last`, `best` or a step. Unset, it is what the run's recipe publishes."""
    if not path.is_dir():
        raise BadInput(f"There is no folder {path}.")
    run = RunFolder(path)
    if record := run.read_record():
        is_dropped = record.state == "completed" and record.step not in run.checkpoints.steps()
        if (is_dropped or not run.checkpoints.steps()) and run.model.is_dir() and checkpoint is None:
            return from_tree(run.model)
        return from_run(run, checkpoint or record.recipe.publish.checkpoint, adapter=adapter, metric=metric)
    if checkpoint is not None:
        raise BadInput(f"A checkpoint can be picked only from a run folder, and {path} is none.")
    if is_checkpoint(path):
        return from_checkpoint(path, _as_its_run_knows(verify_checkpoint(path), run_holding(path)), adapter=adapter)
    if policy := nemo_policy_folder(path):
        return from_nemo(policy)
    return from_tree(path)


def from_run(run: RunFolder, checkpoint: str, *, adapter: bool = False, metric: str | None = None) -> Publishable:
    damage: list[str] = []
    choose = partial(chosen_step, run, checkpoint, metric=metric)
    step = run.checkpoints.whole(choose, lambda _, error: damage.append(str(error)))
    if step is None:
        raise Damaged(" ".join(damage)) if damage else BadInput(no_such_checkpoint(run, checkpoint))
    folder = run.checkpoints.path(step)
    model = from_checkpoint(folder, _as_its_run_knows(read_manifest(folder), run), adapter=adapter)
    remarks = [f"{error} It was passed over for step {step}." for error in damage]
    if checkpoint == "last" and not damage and (reached := run.require_record().step) > step:
        remarks.append(f"The run has reached step {reached}, but its newest checkpoint is of step {step}.")
    return replace(model, remarks=remarks)


def _as_its_run_knows(manifest: Manifest, run: RunFolder | None) -> Manifest:
    """The run knows where the base model now is, and of evaluations that came after the checkpoint was written."""
    if run is None:
        return manifest
    base = run.require_record().model
    history = [evaluation for evaluation in evaluations_of(run) if evaluation.step <= manifest.step]
    known = {"model": base} if base.fingerprint == manifest.model.fingerprint else {}
    return manifest.model_copy(update={"history": history or manifest.history, **known})


def from_tree(folder: Path) -> Publishable:
    require_loadable(folder)
    receipt = read_receipt(folder)
    if receipt:
        # Its owner may well have edited the card or the generation config.
        verify_files(folder, {name: file for name, file in receipt.files.items() if name.endswith(".safetensors")})
    written = {ADAPTER_CONFIG: (folder / ADAPTER_CONFIG).read_text("utf-8")} if is_adapter(folder) else {}
    weights, readme = SafetensorsFolder(folder, ADAPTER_WEIGHTS if written else SINGLE_FILE), folder / "README.md"
    card = readme.read_text(encoding="utf-8") if readme.exists() else converted_card(None, "a Hugging Face folder")
    dtypes = {name: tensor.dtype for name, tensor in weights.described.items()}
    step, lineage = (receipt.step, receipt.lineage) if receipt else (None, [])
    return Publishable(folder, dtypes, [weights], companion_files(folder), card, step, written=written, lineage=lineage)
