"""The model that a run starts from: fetched once, pinned, and recognisable later."""

import hashlib
import json
import os
import re
from pathlib import Path

from pydantic import BaseModel

from checkpoints.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    companion_files,
    is_adapter,
    read_adapter_config,
)
from checkpoints.publishing.receipt import read_receipt
from checkpoints.safetensors_index import SINGLE_FILE, stored_tensors
from grpo.errors import BadInput, Damaged

_SAMPLED_BYTES = 4096
_READABLE_QUANTIZATIONS = ("fp8", "mxfp4")


class SourceModel(BaseModel):
    name: str
    """A Hub name, or an absolute path."""
    commit: str | None
    """None for a local folder."""
    folder: Path
    fingerprint: str
    lineage: list[str] = []
    """If grpoflow published it: the model, its parent, and so on, each in words."""
    is_published: bool = False
    """By grpoflow, into a folder that the run which wrote it may replace."""
    adapts: "SourceModel | None" = None
    """If `name` is a PEFT adapter: the model that it goes on."""
    quantization: str | None = None
    """FP8 or MXFP4, if that is how its maker's files hold the weights."""
    checkpoint_dtype: str | None = None
    """If `name` is a checkpoint of grpoflow's: what its run computed in."""

    @property
    def is_converted(self) -> bool:
        """The run trains on weights that it writes itself as it starts, and that no other folder holds."""
        return bool(self.adapts or self.quantization or self.checkpoint_dtype)

    @property
    def awaits_conversion(self) -> bool:
        if self.checkpoint_dtype:
            return self.folder.name == "base"
        return self.is_unmerged or bool(self.quantization and _quantization_of(self.folder, self.name))

    @property
    def is_unmerged(self) -> bool:
        """`folder` is still the adapter's, and not yet the run's own folder with the merged weights."""
        return self.adapts is not None and (self.folder / ADAPTER_CONFIG).exists()

    @property
    def config_folder(self) -> Path:
        return self.adapts.folder if self.adapts and self.is_unmerged else self.folder

    @property
    def ancestry(self) -> list[str]:
        """As `lineage`, for any model. It holds no path."""
        older = self.adapts.ancestry if self.adapts else []
        if self.commit:
            return [f"[{self.name}](https://huggingface.co/{self.name}) at commit `{self.commit}`", *older]
        path = Path(self.name)
        name = "/".join(path.parts[-2:]) if path.name == "model" else path.name
        if cached := re.fullmatch(r".*/models--([\w.-]+)--([\w.-]+)/snapshots/\w+", self.name):
            name = "/".join(cached.groups())
        return self.lineage or [f"the local {'adapter' if self.adapts else 'model'} {as_code(name)}", *older]


def as_code(name: str) -> str:
    """In Markdown, where it stays text."""
    return "`" + " ".join(name.replace("`", "'").split()) + "`"


def fetch_model(
    name: str, revision: str | None = None, *, weights: bool = True, base: str | None = None
) -> SourceModel:
    """With `weights=False`, a Hub model's folder may hold only its config and tokenizer. `base` is `model.base`."""
    folder, commit, holds_adapter = _locate(name, revision, weights=weights, as_adapter=bool(base))
    if base and not holds_adapter:
        raise BadInput(f"`model.base` is for an adapter, and {name} has no {ADAPTER_CONFIG}.")
    if holds_adapter:
        return _described(name, commit, folder, _fetch_base(name, folder, base, weights=weights))
    model = _described(name, commit, folder)
    _require_adapter_merged(model)
    return model


def with_weights(model: SourceModel) -> SourceModel:
    """Completes a model that was fetched without them."""
    if model.adapts:
        return model.model_copy(update={"adapts": with_weights(model.adapts)})
    return fetch_model(model.name, model.commit) if model.commit else model


def fingerprint_of(folder: Path, adapts: SourceModel | None = None) -> str:
    """Covers config, tokenizer and the middle of every tensor. Reading all weights would take minutes."""
    digest = hashlib.sha256((folder / ADAPTER_CONFIG).read_bytes() + adapts.fingerprint.encode() if adapts else b"")
    for file in companion_files(folder).values():
        digest.update(file.read_bytes())
    for name, tensor in sorted(stored_tensors(folder, ADAPTER_WEIGHTS if adapts else SINGLE_FILE).items()):
        start = max(tensor.start, (tensor.start + tensor.end - _SAMPLED_BYTES) // 2)
        with tensor.file.open("rb") as stream:
            stream.seek(start)
            digest.update(f"{name}{tensor.shape}".encode() + stream.read(min(_SAMPLED_BYTES, tensor.end - start)))
    return digest.hexdigest()


def _locate(name: str, revision: str | None, *, weights: bool, as_adapter: bool) -> tuple[Path, str | None, bool]:
    """The folder, the Hub's commit, and whether the folder is to be read as an adapter."""
    if not name.startswith("/"):
        from checkpoints.model_download import download

        folder, holds_adapter = download(name, revision, weights=weights, as_adapter=as_adapter)
        return folder, folder.name, holds_adapter
    folder = Path(name)
    if not folder.is_dir():
        raise BadInput(f"`model.name`: there is no folder {folder}.")
    if revision:
        raise BadInput(f"`model.revision` is for Hub models, and {folder} is a folder.")
    return folder, None, (folder / ADAPTER_CONFIG).is_file() if as_adapter else is_adapter(folder)


def _described(name: str, commit: str | None, folder: Path, adapts: SourceModel | None = None) -> SourceModel:
    quantization = None if adapts else _quantization_of(folder, name)
    try:
        receipt = None if commit else read_receipt(folder)
        fingerprint = commit if commit and not adapts else fingerprint_of(folder, adapts)
    except Damaged as error:
        raise BadInput(f"`model.name`: {error}") from None
    return SourceModel(
        name=name,
        commit=commit,
        folder=folder,
        fingerprint=fingerprint,
        lineage=receipt.lineage if receipt else [],
        is_published=receipt is not None,
        adapts=adapts,
        quantization=quantization,
    )


def _fetch_base(name: str, adapter: Path, given: str | None, *, weights: bool) -> SourceModel:
    if not (adapter / ADAPTER_WEIGHTS).is_file():
        raise BadInput(f"`model.name`: the adapter {name} has no {ADAPTER_WEIGHTS}. Save it with safetensors.")
    named, revision = _named_base(adapter)
    if not (base := given or named):
        raise BadInput(f"`model.name`: the adapter {name} does not say which model it goes on. Set `model.base`.")
    if not given and name.startswith("/"):
        # A relative path starts where the adapter was trained, which was most likely in a folder around it.
        places = (os.path.realpath(parent / base) for parent in adapter.parents)
        base = next((place for place in places if os.path.isfile(f"{place}/config.json")), base)  # noqa: PTH113
    try:
        if not given and base.startswith("." if name.startswith("/") else (".", "/")):
            raise BadInput("that is a folder on the machine where it was trained.")
        revision = revision if base == named and not base.startswith("/") else None
        folder, commit, holds_adapter = _locate(base, revision, weights=weights, as_adapter=False)
        if holds_adapter:
            raise BadInput("that is an adapter too.")
        if (model := _described(base, commit, folder)).quantization:
            raise BadInput(f"that is in {model.quantization}, and an adapter is merged only into unquantized weights.")
        return model
    except BadInput as error:
        cause = str(error).removeprefix("`model.name`: ")
        raise BadInput(
            f"`model.name`: {name} is an adapter for {base}, but {cause} Set `model.base` to the model that it goes on."
        ) from None


def _named_base(adapter: Path) -> tuple[str, str | None]:
    try:
        config = read_adapter_config(adapter)
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"`model.name`: {adapter / ADAPTER_CONFIG} cannot be read: {error}") from None
    return str(config.get("base_model_name_or_path") or ""), config.get("revision") and str(config["revision"])


def _require_adapter_merged(model: SourceModel) -> None:
    """Whole weights beside an adapter are taken to hold it, unless they are the older files that it was trained on."""
    adapter = model.folder / ADAPTER_WEIGHTS
    if model.commit or not (adapter.exists() and (model.folder / ADAPTER_CONFIG).exists()):
        return
    written = max(tensor.file.stat().st_mtime for tensor in stored_tensors(model.folder).values())
    if Path(_named_base(model.folder)[0]).name in ("", model.folder.name) and written < adapter.stat().st_mtime:
        raise BadInput(
            f"`model.name`: {model.name} holds whole weights and a newer {ADAPTER_WEIGHTS}, which may not be merged "
            f"into them. To apply the adapter, set `model.base` to this folder too. If the weights hold it already, "
            f"move {ADAPTER_CONFIG} out of the folder."
        )


def _quantization_of(folder: Path, name: str) -> str | None:
    """Refuses a config.json that is of no use."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"`model.name`: {name} has no readable config.json: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput(f"`model.name`: the config.json of {name} names no `model_type`.")
    if not (settings := config.get("quantization_config")):
        return None
    method = str(settings.get("quant_method") or "an unnamed method" if isinstance(settings, dict) else settings)
    if method not in _READABLE_QUANTIZATIONS:
        raise BadInput(
            f"`model.name`: {name} is quantized with {method}, and only FP8 and MXFP4 can be read. "
            "Train the model that it was made from."
        )
    return method.upper()
