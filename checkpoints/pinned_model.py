"""`base-model/`: a run's own folder with the model that it starts from.

A run has one if the given folder may be replaced, is a checkpoint, is quantized, or would not be read the same way by
all libraries. Workers, checkpoints and publication then see only an ordinary model.
"""

import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from checkpoints.base_model import SourceModel, fingerprint_of
from checkpoints.checkpoint_model import write_model
from checkpoints.files import whole_folder
from checkpoints.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapted_companions,
    change_config,
    companion_files,
    copy_files,
    has_weights,
)
from checkpoints.safetensors_index import INDEX, SINGLE_FILE, stored_tensors
from grpo.errors import BadInput, Damaged

PINNED = "base-model"
MERGED_ADAPTER = "merged-adapter"
"""The folder in it that keeps the adapter, so that it can be published together with the one that is trained."""
_ORIGIN = "origin"


def pin(model: SourceModel, run: Path, config_changes: Mapping[str, Any]) -> SourceModel:
    if known := pinned(model, run):
        return known
    is_another_runs = model.folder.name == PINNED and pinned(model, model.folder.parent) is not None
    if not (model.is_published or is_another_runs or needs_view(model, config_changes)):
        return model
    with whole_folder(run / PINNED) as scratch:
        if model.adapts and model.is_unmerged:
            _write_merged(model, model.adapts, scratch, config_changes)
        elif model.awaits_conversion and model.checkpoint_dtype:
            write_model(model.folder.parent, scratch)
        elif model.awaits_conversion:
            _write_dequantized(model.folder, scratch, config_changes)
        else:
            write_view(model.folder, scratch, config_changes, _link_or_copy)
        if model.adapts:
            adapter = model.folder if model.is_unmerged else model.folder / MERGED_ADAPTER
            copy_files({name: adapter / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}, scratch / MERGED_ADAPTER)
        if not (is_another_runs or model.checkpoint_dtype) and _have_changed([model, model.adapts]):
            raise BadInput(f"`model.name`: {model.name} was replaced while the run started. Start it again.")
        (scratch / _ORIGIN).write_text(_seal(model, scratch))
    return model.model_copy(update={"folder": run / PINNED})


def pinned(model: SourceModel, run: Path) -> SourceModel | None:
    """That model, if the run folder has it."""
    folder = (run / PINNED).absolute()
    with suppress(OSError, Damaged):
        if (folder / _ORIGIN).read_text() == _seal(model, folder):
            return model.model_copy(update={"folder": folder})
    return None


def was_changed_by_user(model: SourceModel) -> bool:
    """A published model that its run has replaced does not count, nor does a folder that is gone."""
    with suppress(OSError, Damaged):
        return _have_changed([part for part in (model, model.adapts) if part and not part.is_published])
    return False


def needs_view(model: SourceModel, config_changes: Mapping[str, Any]) -> bool:
    """transformers applies any adapter that it finds in a folder, and vLLM may load any weights that it finds."""
    if config_changes or model.awaits_conversion or (model.folder / ADAPTER_CONFIG).exists():
        return True
    shards = {tensor.file for tensor in stored_tensors(model.folder).values()} if has_weights(model.folder) else None
    return bool(shards and set(model.folder.glob("*.safetensors")) - shards)


def write_view(
    folder: Path, target: Path, config_changes: Mapping[str, Any], link: Callable[[Path, Path], None] = os.symlink
) -> None:
    """The model without any other files, such as an adapter's, and with links for its weights."""
    copy_files(companion_files(folder), target)
    change_config(target, config_changes)
    if has_weights(folder):
        shards = {tensor.file for tensor in stored_tensors(folder).values()}
        for file in shards | ({folder / INDEX} if folder / SINGLE_FILE not in shards else set()):
            (target / file.relative_to(folder)).parent.mkdir(exist_ok=True)
            link(file.resolve(), target / file.relative_to(folder))


def _write_merged(model: SourceModel, base: SourceModel, target: Path, base_changes: Mapping[str, Any]) -> None:
    from checkpoints.given_adapter import GivenAdapter

    with TemporaryDirectory(prefix="grpoflow-base-") as view:
        write_view(base.folder, Path(view), base_changes)
        adapter = GivenAdapter(model.folder, Path(view))
        copy_files(adapted_companions(Path(view), model.folder), target)
        change_config(target, adapter.config_changes)
        adapter.write_merged(Path(view), target)


def describe_dequantized(folder: Path, target: Path, config_changes: Mapping[str, Any]) -> None:
    """All of the dequantized model but its weights."""
    copy_files(companion_files(folder), target)
    change_config(target, {**config_changes, "quantization_config": None})


def _write_dequantized(folder: Path, target: Path, config_changes: Mapping[str, Any]) -> None:
    from checkpoints.dequantizing import DequantizedFolder
    from checkpoints.tensor_files import write_shards

    describe_dequantized(folder, target, config_changes)
    write_shards(DequantizedFolder(folder).shards(), target)


def _link_or_copy(file: Path, target: Path) -> None:
    """A hard link takes no space until the original goes."""
    try:
        os.link(file, target)
    except OSError:
        shutil.copyfile(file, target)


def _have_changed(models: list[SourceModel | None]) -> bool:
    return any(m and not m.commit and fingerprint_of(Path(m.name), m.adapts) != m.fingerprint for m in models)


def _seal(model: SourceModel, folder: Path) -> str:
    """Says what the folder was made from, and shows whether it is still as it was written."""
    return f"{model.fingerprint} {fingerprint_of(folder)}\n"
