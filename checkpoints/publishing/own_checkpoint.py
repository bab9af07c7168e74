"""A grpoflow checkpoint as something to publish."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from checkpoints import adapters
from checkpoints.base_model import SourceModel, companion_files, fetch_model
from checkpoints.pinned_model import pinned
from checkpoints.publishing.card import lineage_of, trained_card
from checkpoints.publishing.publishable import Publishable
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import Manifest
from checkpoints.tensor_files import SAFETENSORS_DTYPES, DcpFolder, SafetensorsFolder, TensorSource
from checkpoints.tensor_names import empty_model
from grpo.errors import BadInput, LastingFault, some_of
from grpo.images.families import family_of
from grpo.images.processor import processor_files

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
        card=trained_card(manifest, adapter=adapter, sees_images=family_of(files) is not None),
        step=manifest.step,
        written=processor_files(files, recipe.data.processor_args) | _generation_config(files),
        rounding=None if lora else recipe.model.rounding_in_force,
        lineage=lineage_of(manifest),
        manifest=manifest,
        base=base,
    )
    if adapter and lora:
        del model.companions["config.json"]  # Loaders would take the folder for a whole model.
        model.written[adapters.CONFIG] = _adapter_config(files, trained, manifest)
        return replace(model, dtypes={name: tensor.dtype for name, tensor in trained.described.items()})
    sources: list[TensorSource] = [trained]
    if untrained := manifest.source_dtypes.keys() - trained.described.keys():
        if base is None:
            source = fetch_model(manifest.model.name, manifest.model.commit)
            if source.fingerprint != manifest.model.fingerprint:
                raise BadInput(f"{source.name} has changed since training, and {some_of(untrained)} must come from it.")
            base = source.folder
        original = SafetensorsFolder(base)
        sources = [adapters.Merged(empty_model(files), original, trained, lora) if lora else trained, original]
    # Format 1 does not say what `auto` came to. fp32 loses nothing either way.
    usual = torch.bfloat16 if (manifest.dtype or recipe.model.dtype) == "bfloat16" else torch.float32
    computed = dict.fromkeys(sources[0].described, usual)
    computed |= {name: torch.float32 for name in manifest.witness.kept_in_float32 if name in computed}
    return replace(model, sources=sources, computed=computed, base=base)


def _base_at_hand(model: SourceModel, checkpoint: Path) -> Path | None:
    """Without a download."""
    with suppress(LastingFault, OSError):
        if own := pinned(model, checkpoint.parent.parent):
            return own.folder
        if stored_tensors(model.folder) and (model.commit or fetch_model(model.name).fingerprint == model.fingerprint):
            return model.folder if model.commit else Path(model.name)
    return None


def _generation_config(files: Path) -> dict[str, str]:
    config = json.loads((files / _GENERATION).read_bytes()) if (files / _GENERATION).exists() else {}
    kept = {key: value for key, value in config.items() if key not in _PENALTIES}
    return {} if kept == config else {_GENERATION: json.dumps(kept, indent=2) + "\n"}


def _adapter_config(files: Path, trained: TensorSource, manifest: Manifest) -> str:
    assert manifest.recipe.model.lora
    model, base = empty_model(files), manifest.model
    layers = {name: model.get_submodule(name) for name in adapters.adapted_layers(trained.described)}
    config = adapters.peft_config(manifest.recipe.model.lora, layers)
    # A local path means nothing to others, and shows how the user's machine is laid out.
    config |= {"base_model_name_or_path": base.name if base.commit else None, "revision": base.commit}
    # By these, PEFT's auto classes know what to load the base model as.
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config |= {"auto_mapping": kind} if family_of(files) else {"task_type": "CAUSAL_LM"}
    return json.dumps(config | {"inference_mode": True}, indent=2) + "\n"
