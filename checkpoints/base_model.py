"""The model that a run starts from: fetched once, pinned, and recognisable later."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel

from checkpoints.publishing.receipt import read_receipt
from checkpoints.safetensors_index import INDEX, SINGLE_FILE, stored_tensors
from grpo.errors import BadInput, Damaged

# Everything but the weights that a published model takes over.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "LICENSE*",
    "NOTICE*",
)
# What the patterns stand for, where the Hub gives no listing.
_USUAL_NAMES = (
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("chat_template.jinja", "chat_template.json"),
    *(f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use", "rag")),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE"),
)
# `from_pretrained` has no need of these, so a mirror or a cache that it has filled may lack them.
_LICENCES = ("LICENSE*", "NOTICE*")
_OLDER_VOCABULARIES = ("vocab.*", "merges.txt", "*.model")  # Beside a tokenizer.json.
_SAMPLED_BYTES = 4096


class SourceModel(BaseModel):
    name: str
    """A Hub name, or an absolute path."""
    commit: str | None
    """None for a local folder."""
    folder: Path
    fingerprint: str
    lineage: list[str] = []
    """If grpoflow published it: the model, its parent, and so on, each in words."""

    @property
    def ancestry(self) -> list[str]:
        """As `lineage`, for any model. It holds no path."""
        if self.commit:
            return [f"[{self.name}](https://huggingface.co/{self.name}) at commit `{self.commit}`"]
        path = Path(self.name)
        name = "/".join(path.parts[-2:]) if path.name == "model" else path.name
        if cached := re.fullmatch(r".*/models--([\w.-]+)--([\w.-]+)/snapshots/\w+", self.name):
            name = "/".join(cached.groups())
        return self.lineage or [f"the local model {as_code(name)}"]


def as_code(name: str) -> str:
    """In Markdown, where it stays text."""
    return "`" + " ".join(name.replace("`", "'").split()) + "`"


def fetch_model(name: str, revision: str | None = None, *, weights: bool = True) -> SourceModel:
    """With `weights=False`, a Hub model's folder may hold only its config and tokenizer."""
    if not name.startswith("/"):
        folder = _download(name, revision, weights)
        _require_config(folder, name)
        return SourceModel(name=name, commit=folder.name, folder=folder, fingerprint=folder.name)
    folder = Path(name)
    if not folder.is_dir():
        raise BadInput(f"`model.name`: there is no folder {folder}.")
    if revision:
        raise BadInput(f"`model.revision` is for Hub models, and {folder} is a folder.")
    _require_config(folder, name)
    try:
        lineage = receipt.lineage if (receipt := read_receipt(folder)) else []
        return SourceModel(name=name, commit=None, folder=folder, fingerprint=_fingerprint(folder), lineage=lineage)
    except Damaged as error:
        raise BadInput(f"`model.name`: {error}") from None


def companion_files(folder: Path) -> dict[str, Path]:
    """By their names within the folder."""
    files = sorted({file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()})
    return {str(file.relative_to(folder)): file for file in files}


def copy_files(files: Mapping[str, Path], target: Path) -> None:
    for name, file in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / name)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from grpo.hub_snapshot import Snapshot

    failure = f"`model.name`: {name} is no folder here, and cannot be fetched from the Hub"
    snapshot = Snapshot(name, "model", revision, failure)
    if not snapshot.pin(["config.json"]):
        snapshot.raise_refusal(["config.json"])
        raise BadInput(f"{failure}: it serves no config.json of {revision or 'that name'}.")
    signs_of_use = [["tokenizer_config.json"], *([[SINGLE_FILE, INDEX]] if weights else [])]
    names = snapshot.find([*COMPANIONS, SINGLE_FILE, INDEX], _USUAL_NAMES, signs_of_use)
    # A star also matches slashes there, and `original/tokenizer.model` is no companion.
    companions = [n for n in names if any(fnmatchcase(n, p) and n.count("/") == p.count("/") for p in COMPANIONS)]
    unread = (*_LICENCES, *(_OLDER_VOCABULARIES if "tokenizer.json" in names else ()))
    snapshot.download(companions, optional=[n for n in companions if any(fnmatchcase(n, p) for p in unread)])
    if not weights:
        return snapshot.folder
    # transformers also prefers the single file.
    if SINGLE_FILE not in names or not snapshot.download([SINGLE_FILE], [SINGLE_FILE] if INDEX in names else []):
        if INDEX not in names:
            snapshot.raise_refusal([SINGLE_FILE, INDEX])
            raise BadInput(f"{failure}: neither {SINGLE_FILE} nor {INDEX} is to be had.")
        snapshot.download(_shards(snapshot.download([INDEX])[INDEX], name))
    return snapshot.folder


def _shards(index: Path, name: str) -> list[str]:
    try:
        return sorted({str(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"`model.name`: the {INDEX} of {name} is no index of shards: {error!r}.") from None


def _require_config(folder: Path, name: str) -> None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"`model.name`: {name} has no readable config.json: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput(f"`model.name`: the config.json of {name} names no `model_type`.")
    if config.get("quantization_config"):
        raise BadInput(f"`model.name`: {name} is quantized. Training needs the model that it was made from.")


def _fingerprint(folder: Path) -> str:
    """Covers config, tokenizer and the middle of every tensor. Reading all weights would take minutes."""
    digest = hashlib.sha256()
    for file in companion_files(folder).values():
        digest.update(file.read_bytes())
    for name, tensor in sorted(stored_tensors(folder).items()):
        start = max(tensor.start, (tensor.start + tensor.end - _SAMPLED_BYTES) // 2)
        with tensor.file.open("rb") as stream:
            stream.seek(start)
            digest.update(f"{name}{tensor.shape}".encode() + stream.read(min(_SAMPLED_BYTES, tensor.end - start)))
    return digest.hexdigest()
