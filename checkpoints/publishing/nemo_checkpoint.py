"""A NeMo RL checkpoint as something to publish: its consolidated tree if whole, else its shards, else DCP."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from ruamel.yaml import YAML, YAMLError

from checkpoints.base_model import fetch_model
from checkpoints.model_files import companion_files
from checkpoints.publishing.card import converted_card
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.publishable import Publishable
from checkpoints.tensor_files import DcpFolder, SafetensorsFolder, TensorSource
from checkpoints.tensor_names import TensorNames, empty_model
from grpo.errors import BadInput, Damaged

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TOKENIZER, _GENERATION = "tokenizer_config.json", "generation_config.json"


def nemo_policy_folder(path: Path) -> Path | None:
    """For `step_N`, `step_N/policy` or `step_N/policy/weights`."""
    candidates = (path / "policy", path, *([path.parent] if path.name == "weights" else []))
    return next((folder for folder in candidates if (folder / "weights").is_dir()), None)


def from_nemo(policy: Path) -> Publishable:
    passed_over: list[str] = []
    for layout, folder in _layouts(policy / "weights"):
        try:
            return _publishable(policy, layout, folder, passed_over)
        except Damaged as damage:
            passed_over.append(f"Passed over the {layout}: {damage}")
    raise Damaged("\n".join([f"{policy} holds no whole weights in any of NeMo RL's layouts.", *passed_over]))


def _layouts(weights: Path) -> Iterator[tuple[str, Path]]:
    if (weights / "model" / "consolidated").is_dir():
        yield "consolidated tree", weights / "model" / "consolidated"
    if any((weights / "model").glob("*.safetensors")):
        yield "safetensors shards", weights / "model"
    for folder in (weights / "model", weights):
        if (folder / ".metadata").exists():
            yield "DCP files", folder


def _publishable(policy: Path, layout: str, folder: Path, remarks: list[str]) -> Publishable:
    base = _base_name(policy)
    source: TensorSource
    if layout == "consolidated tree":
        require_loadable(folder)
        source = SafetensorsFolder(folder)
    else:
        source = DcpFolder(folder, safetensors=layout == "safetensors shards")
    beside = (folder, policy / "weights" / "model" / ".hf_metadata")
    config_folder = next((place for place in beside if (place / "config.json").exists()), None)
    if config_folder is None:
        if base is None:
            raise BadInput(f"{policy} has no config.json, and no config.yaml beside it names `policy.model_name`.")
        config_folder = fetch_model(base, weights=False).folder
    try:
        config = json.loads((config_folder / "config.json").read_bytes())
        architecture = empty_model(config_folder)
    except (OSError, ValueError) as error:
        raise Damaged(f"{config_folder / 'config.json'} cannot be used: {error}") from None
    TensorNames(architecture, source.described)
    declared = getattr(torch, str(config.get("dtype") or config.get("torch_dtype")), None)
    dtypes = {
        name: declared if isinstance(declared, torch.dtype) and tensor.is_floating_point() else tensor.dtype
        for name, tensor in source.described.items()
    }
    if architecture.config.tie_word_embeddings and {_EMBEDDING, _HEAD} <= dtypes.keys():
        _require_still_tied(source, folder)
        del dtypes[_HEAD]
    card = converted_card(base if base and _is_hub_name(base) else None, "a NeMo RL checkpoint")
    companions, lacking = _companions(config_folder, policy / "tokenizer", base)
    remarks = [*remarks, f"Read the {layout} in {folder}.", *lacking]
    return Publishable(policy, dtypes, [source], companions, card, remarks=remarks)


def _companions(config_folder: Path, tokenizer_folder: Path, base: str | None) -> tuple[dict[str, Path], list[str]]:
    """Takes from the base model what the checkpoint lacks, and returns a warning for what neither has."""
    files = companion_files(config_folder) | companion_files(tokenizer_folder)
    of_base: dict[str, Path] = {}
    if base and not {_TOKENIZER, _GENERATION} <= files.keys():
        with suppress(BadInput):
            of_base = companion_files(fetch_model(base, weights=False).folder)
    # Two tokenizers' files must not mix.
    files = {name: file for name, file in of_base.items() if name == _GENERATION or _TOKENIZER not in files} | files
    return files, [
        f"Warning: the model has no {name}. It is not in the checkpoint, nor to be had from its base model."
        for name in (_TOKENIZER, _GENERATION)
        if name not in files
    ]


def _require_still_tied(source: TensorSource, folder: Path) -> None:
    pair = {name: torch.empty_like(source.described[name], device="cpu") for name in (_EMBEDDING, _HEAD)}
    source.read_into(pair)
    if not torch.equal(pair[_EMBEDDING], pair[_HEAD]):
        raise Damaged(f"The config ties {_HEAD} to the embedding, but in {folder} they differ.")


def _base_name(policy: Path) -> str | None:
    file = policy.parent / "config.yaml"
    try:
        return str(YAML(typ="safe", pure=True).load(file)["policy"]["model_name"]) if file.exists() else None
    except (YAMLError, KeyError, TypeError) as error:
        raise BadInput(f"{file} does not give `policy.model_name`: {error}") from None


def _is_hub_name(name: str) -> bool:
    return name.count("/") == 1 and not name.startswith(("/", ".", "~")) and not Path(name).exists()
