"""A grpoflow checkpoint as something to publish."""

import json
from pathlib import Path

from checkpoints import adapters
from checkpoints.base_model import companion_files, fetch_model
from checkpoints.publishing.card import trained_card
from checkpoints.publishing.export import Publishable
from checkpoints.store import Manifest
from checkpoints.tensor_files import SAFETENSORS_DTYPES, DcpFolder, SafetensorsFolder, TensorSource
from checkpoints.tensor_names import empty_model
from grpo.errors import BadInput, some_of
from grpo.images.families import family_of
from grpo.images.processor import processor_files


def from_checkpoint(folder: Path, manifest: Manifest, *, adapter: bool = False) -> Publishable:
    trained, base, recipe = DcpFolder(folder / "weights"), folder / "base", manifest.recipe
    companions, written = companion_files(base), processor_files(base, recipe.data.processor_args)
    card = trained_card(manifest, adapter=adapter, sees_images=family_of(base) is not None)
    if adapter and recipe.model.lora:
        del companions["config.json"]  # Loaders would take the folder for a whole model.
        dtypes = {name: tensor.dtype for name, tensor in trained.described.items()}
        written[adapters.CONFIG] = _adapter_config(base, trained, manifest)
        return Publishable(folder, dtypes, [trained], companions, card, manifest.step, written=written)
    sources: list[TensorSource] = [trained]
    if untrained := manifest.source_dtypes.keys() - trained.described.keys():
        source = fetch_model(manifest.model.name, manifest.model.commit)
        if source.fingerprint != manifest.model.fingerprint:
            raise BadInput(f"{source.name} has changed since training, and {some_of(untrained)} must come from it.")
        files = SafetensorsFolder(source.folder)
        lora = recipe.model.lora
        sources = [adapters.Merged(empty_model(base), files, trained, lora) if lora else trained, files]
    dtypes = {name: SAFETENSORS_DTYPES[dtype] for name, dtype in manifest.source_dtypes.items()}
    return Publishable(folder, dtypes, sources, companions, card, manifest.step, written=written)


def _adapter_config(base: Path, trained: TensorSource, manifest: Manifest) -> str:
    assert manifest.recipe.model.lora
    model = empty_model(base)
    layers = {name: model.get_submodule(name) for name in adapters.adapted_layers(trained.described)}
    config = adapters.peft_config(manifest.recipe.model.lora, layers)
    config |= {"base_model_name_or_path": manifest.model.name, "revision": manifest.model.commit}
    # By these, PEFT's auto classes know what to load the base model as.
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config |= {"auto_mapping": kind} if family_of(base) else {"task_type": "CAUSAL_LM"}
    return json.dumps(config | {"inference_mode": True}, indent=2) + "\n"
