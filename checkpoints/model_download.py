"""Downloads a model or an adapter from the Hub."""

import json
from pathlib import Path

from checkpoints.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, matches
from checkpoints.safetensors_index import INDEX, SINGLE_FILE
from grpo.data.hub_snapshot import Snapshot
from grpo.errors import BadInput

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


def download(name: str, revision: str | None, *, weights: bool, as_adapter: bool = False) -> tuple[Path, bool]:
    """Returns the folder, and whether it is to be read as an adapter. An adapter always comes with its weights."""
    failure = f"`model.name`: {name} is no folder here, and cannot be fetched from the Hub"
    snapshot = Snapshot(name, "model", revision, failure)
    if not snapshot.pin(["config.json", ADAPTER_CONFIG]):
        snapshot.raise_refusal(["config.json"])
        raise BadInput(f"{failure}: it serves no config.json of {revision or 'that name'}.")
    signs_of_use = [["tokenizer_config.json", ADAPTER_CONFIG], *([[SINGLE_FILE, INDEX]] if weights else [])]
    names = snapshot.find([*COMPANIONS, SINGLE_FILE, INDEX, ADAPTER_CONFIG], _USUAL_NAMES, signs_of_use)
    companions = [name for name in names if matches(name, COMPANIONS)]
    unread = (*_LICENCES, *(_OLDER_VOCABULARIES if "tokenizer.json" in names else ()))
    snapshot.download(companions, optional=[name for name in companions if matches(name, unread)])
    if ADAPTER_CONFIG in names and (as_adapter or {SINGLE_FILE, INDEX}.isdisjoint(names)):
        snapshot.download([ADAPTER_CONFIG, ADAPTER_WEIGHTS])
        return snapshot.folder, True
    if not weights:
        return snapshot.folder, False
    # transformers also prefers the single file.
    if SINGLE_FILE not in names or not snapshot.download([SINGLE_FILE], [SINGLE_FILE] if INDEX in names else []):
        if INDEX not in names:
            snapshot.raise_refusal([SINGLE_FILE, INDEX])
            raise BadInput(f"{failure}: neither {SINGLE_FILE} nor {INDEX} is to be had.")
        snapshot.download(_shards(snapshot.download([INDEX])[INDEX], name))
    return snapshot.folder, False


def _shards(index: Path, name: str) -> list[str]:
    try:
        return sorted({str(shard) for shard in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"`model.name`: the {INDEX} of {name} is no index of shards: {error!r}.") from None
