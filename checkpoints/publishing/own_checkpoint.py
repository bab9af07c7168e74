"""A grpoflow checkpoint as something to publish."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from checkpoints import adapters
from checkpoints.base_model import SourceModel, fetch_model, fingerprint_of
from checkpoints.model_config import is_wrapped
from checkpoints.model_files import ADAPTER_CONFIG, companion_files
from checkpoints.pinned_model import MERGED_ADAPTER, PINNED, pinned
from checkpoints.publishing.card import trained_card
from checkpoints.publishing.lineage import lineage_of
from checkpoints.publishing.publishable import Publishable
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import Manifest
from checkpoints.tensor_files import SAFETENSORS_DTYPES, DcpFolder, SafetensorsFolder, TensorSource
from checkpoints.tensor_names import empty_model
from grpo.config.recipe import Lora
from grpo.data.images.processor import processor_files
from grpo.data.stop_tokens import stop_ids_in
from grpo.errors import BadInput, PermanentError, some_of

_GENERATION = "generation_config.json"
# transformers applies these even to greedy decoding, and no run does.
_PENALTIES = {"repetition_penalty", "no_repeat_ngram_size", "min_length", "min_new_tokens", "num_beams"}


def from_checkpoint(folder: Path, manifest: Manifest, *, adapter: bool = False) -> Publishable:
    trained, files, recipe = DcpFolder(folder / "weights"), folder / "base", manifest.recipe
    lora, base = recipe.model.lora, _base_at_hand(manifest.model, folder)
    model = Publishable(
        origin=folder,
        dtypes={name: SAFETENSORS_DTYPES[dtype] for name, dtype in manifest.source_dtypes.items()},
        sources=[trained],
        companions=companion_files(files),
        card=trained_card(manifest, files, adapter=adapter),
        step=manifest.step,
        written=processor_files(files, recipe.data.processor_args) | _generation_config(files, manifest.stop_ids),
        rounding=None if lora else recipe.model.rounding_in_force,
        lineage=lineage_of(manifest),
        manifest=manifest,
        base=base,
    )
    if adapter and lora:
        return _as_adapter(model, trained, manifest, lora)
    sources: list[TensorSource] = [trained]
    if untrained := manifest.source_dtypes.keys() - trained.described.keys():
        original = SafetensorsFolder(base := base or _fetch_base(manifest.model, untrained))
        sources = [adapters.Merged(empty_model(files), original, trained, lora) if lora else trained, original]
    # Format 1 does not say what `auto` came to. fp32 loses nothing either way.
    usual = torch.bfloat16 if (manifest.dtype or recipe.model.dtype) == "bfloat16" else torch.float32
    computed = dict.fromkeys(sources[0].described, usual)
    computed |= {name: torch.float32 for name in manifest.witness.kept_in_float32 if name in computed}
    return replace(model, sources=sources, computed=computed, base=base)


def _as_adapter(model: Publishable, trained: TensorSource, manifest: Manifest, settings: Lora) -> Publishable:
    """For the model that the user has. If the run started from an adapter, that is the one which it went on."""
    files, base, adapted = model.origin / "base", manifest.model, model.base
    if base.adapts:
        from checkpoints.given_adapter import GivenAdapter

        given = GivenAdapter((model.base or _fetch_base(base, ["its adapter"])) / MERGED_ADAPTER, files)
        trained, settings = adapters.joined(given.factors(), trained, settings)
        adapted = _original_at_hand(base := base.adapts)
    return replace(
        model,
        sources=[trained],
        dtypes={name: tensor.dtype for name, tensor in trained.described.items()},
        # With a config.json, loaders would take the folder for a whole model.
        companions={name: file for name, file in model.companions.items() if name != "config.json"},
        written=model.written | {ADAPTER_CONFIG: _adapter_config(files, trained, settings, base)},
        adapted=adapted,
    )


def _base_at_hand(model: SourceModel, checkpoint: Path) -> Path | None:
    """Without a download."""
    own = pinned(model, checkpoint.parent.parent) or pinned(model, model.folder.parent)
    return own.folder if own else None if model.is_converted else _original_at_hand(model)


def _original_at_hand(model: SourceModel) -> Path | None:
    """Not beside an adapter, which transformers would apply."""
    folder = model.folder if model.commit else Path(model.name)
    with suppress(PermanentError, OSError):
        is_same = stored_tensors(folder) and (model.commit or fingerprint_of(folder) == model.fingerprint)
        return folder if is_same and not (folder / ADAPTER_CONFIG).exists() else None
    return None


def _fetch_base(model: SourceModel, needed: Collection[str]) -> Path:
    if model.is_converted:
        origin = (
            f"weights in {model.quantization}"
            if model.quantization
            else "an adapter"
            if model.adapts
            else "a checkpoint"
        )
        raise BadInput(
            f"The run started from {origin}, so {some_of(needed)} must come from its folder {PINNED}. "
            "Publish the checkpoint from within its run folder."
        )
    source = fetch_model(model.name, model.commit)
    if source.fingerprint != model.fingerprint:
        raise BadInput(f"{source.name} has changed since training, and {some_of(needed)} must come from it.")
    return source.folder


def _generation_config(files: Path, stop_ids: list[int]) -> dict[str, str]:
    """With the tokens that the run stopped at, which for a base model are more than its files name."""
    file = files / (_GENERATION if (files / _GENERATION).exists() else "config.json")
    config: dict[str, Any] = json.loads(file.read_bytes())
    declared = stop_ids_in(config)
    if file.name != _GENERATION:
        config = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    kept = {key: value for key, value in config.items() if key not in _PENALTIES}
    if added := [stop for stop in stop_ids if stop not in declared]:
        kept["eos_token_id"] = declared + added
    return {} if kept == config else {_GENERATION: json.dumps(kept, indent=2) + "\n"}


def _adapter_config(files: Path, tensors: TensorSource, settings: Lora, base: SourceModel) -> str:
    model = empty_model(files)
    layers = {name: model.get_submodule(name) for name in adapters.adapted_layers(tensors.described)}
    config = adapters.peft_config(settings, layers)
    # A local path means nothing to others, and shows how the user's machine is laid out.
    config |= {"base_model_name_or_path": base.name if base.commit else None, "revision": base.commit}
    # By these, PEFT's auto classes know what to load the base model as.
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config |= {"auto_mapping": kind} if is_wrapped(model.config) else {"task_type": "CAUSAL_LM"}
    return json.dumps(config | {"inference_mode": True}, indent=2) + "\n"
