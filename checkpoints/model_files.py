"""The files in a Hugging Face folder: those of a whole model, and those of a PEFT adapter. It needs no torch."""

import json
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from checkpoints.safetensors_index import INDEX, SINGLE_FILE

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_VOCABULARY = ("tokenizer.json", "vocab.*", "merges.txt", "*.model")
_TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja")
# Everything but the weights that a published model takes over.
COMPANIONS = (
    *("config.json", "generation_config.json", "tokenizer*.json", *_VOCABULARY, *_TOKEN_LISTS, *_TEMPLATES),
    *("*processor_config.json", "LICENSE*", "NOTICE*"),
)


def has_weights(folder: Path) -> bool:
    """Those of a whole model. `check` does not download them."""
    return any((folder / file).exists() for file in (SINGLE_FILE, INDEX))


def has_vocabulary(folder: Path) -> bool:
    """Without one, transformers makes up an empty tokenizer."""
    return any(matches(name, _VOCABULARY) for name in companion_files(folder))


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights(folder)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))


def companion_files(folder: Path) -> dict[str, Path]:
    """By their names within the folder."""
    files = sorted({file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()})
    return {str(file.relative_to(folder)): file for file in files}


def adapted_companions(base: Path, adapter: Path) -> dict[str, Path]:
    """The adapter's own files win, as its training may have added tokens. Two tokenizers' files must not mix."""
    own = {name: file for name, file in companion_files(adapter).items() if name != "config.json"}
    has_own_vocabulary = any(matches(name, _VOCABULARY) for name in own)
    settings = json.loads(own["tokenizer_config.json"].read_bytes()) if "tokenizer_config.json" in own else {}
    has_template = "chat_template" in settings or any(matches(name, _TEMPLATES) for name in own)
    replaced = _VOCABULARY * has_own_vocabulary + _TOKEN_LISTS * bool(settings) + _TEMPLATES * has_template
    return {name: file for name, file in companion_files(base).items() if not matches(name, replaced)} | own


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    """A star stops at a slash, so `original/tokenizer.model` is no `*.model`."""
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def copy_files(files: Mapping[str, Path], target: Path) -> None:
    for name, file in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / name)


def change_config(folder: Path, changes: Mapping[str, Any]) -> None:
    """None removes a key. A wrapped language model has its settings in `text_config`, and some at the top too."""
    if not changes:
        return

    def changed(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: new for key, new in (settings | dict(changes)).items() if new is not None or key not in changes}

    config = json.loads((file := folder / "config.json").read_bytes())
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = changed(config["text_config"])
    file.write_text(json.dumps(changed(config), indent=2) + "\n")
