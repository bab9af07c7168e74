"""A PEFT adapter that is given as `model.name`, and its sum with the model that it goes on."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from checkpoints.adapters import PREFIX
from checkpoints.config_changes import embedding_and_head
from checkpoints.model_config import is_wrapped
from checkpoints.model_files import ADAPTER_WEIGHTS, read_adapter_config
from checkpoints.tensor_files import SafetensorsFolder, write_shards
from checkpoints.tensor_names import TensorNames, empty_model, layer_of
from checkpoints.weight_conversion import Conversions
from grpo.errors import BadInput, some_of

# The others, such as PiSSA, take the adapter's first values out of the base model's weights.
_LEAVING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# PEFT writes these beside a resized embedding that is trained, and never reads them.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module|lm_head\.token_adapter)\.")
_REMEDY = "Merge it with PEFT, and give the result as `model.name`."


class GivenAdapter:
    """PEFT loads it into a model whose own weights take no memory, and then merges one layer at a time."""

    def __init__(self, folder: Path, config_folder: Path) -> None:
        """`config_folder` has the base model's config.json. Raises `BadInput` unless the adapter fits that model."""
        _require_mergeable(read_adapter_config(folder))
        self._config_folder, self._tensors = config_folder, SafetensorsFolder(folder, ADAPTER_WEIGHTS).described
        model = empty_model(config_folder)
        self._embedding, self._head = embedding_and_head(model)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self._was_tied = ends[0].weight is ends[1].weight
        self.config_changes: dict[str, Any] = {}
        """What the merged model's config has to say otherwise than the base model's."""
        if (rows := self._saved_rows(self._embedding)) not in (None, len(ends[0].weight)):
            if not self._was_tied and self._saved_rows(self._head) != rows:
                raise BadInput(f"`model.name`: the adapter has an embedding for {rows:,} tokens, but no output layer.")
            self.config_changes["vocab_size"] = rows
            model.resize_token_embeddings(rows, mean_resizing=False)
            ends = model.get_input_embeddings(), model.get_output_embeddings()
        for name, parameter in [*model.named_parameters(remove_duplicate=False)]:
            _set(model, name, torch.zeros(()).expand(parameter.shape))
        if self._was_tied:
            ends[1].weight = ends[0].weight
        adapted = _load(model, folder, self._tensors)
        if self._was_tied and ends != (model.get_input_embeddings(), model.get_output_embeddings()):
            self.config_changes["tie_word_embeddings"] = False  # The adapter changes one of them.
        self._has_own_embedding = isinstance(model.get_input_embeddings(), ModulesToSaveWrapper)
        self._layers: dict[torch.nn.Module, list[Any]] = defaultdict(list)
        for layer in [*adapted.modules()]:
            if isinstance(layer, BaseTunerLayer):
                self._layers[layer.get_base_layer()].append(layer)
            elif isinstance(layer, ModulesToSaveWrapper):  # Unloading would put the untrained module back.
                layer.original_module = layer.modules_to_save["default"]
        self._model: Any = adapted.unload()
        for module, (layer, *_) in self._layers.items():
            if getattr(layer, "lora_bias", {}).get("default") and getattr(module, "bias", None) is None:
                raise BadInput(
                    "`model.name`: the adapter has `lora_bias` on a layer without a bias, and cannot be merged."
                )

    def factors(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """By layer, the A and B whose product it adds. Raises `BadInput` if it does more than that."""
        names, found = {module: name for name, module in self._model.named_modules()}, {}
        for module, (layer, *_) in self._layers.items():
            is_linear = type(layer) is Linear
            if is_linear and not layer.lora_variant and module in names:
                a, b = (factor["default"].weight.detach().float() for factor in (layer.lora_A, layer.lora_B))
                found[names[module]] = a, b * layer.scaling["default"]
        if len(self._tensors) != 2 * len(found):
            raise BadInput(
                "`publish.adapter`: the adapter in `model.name` is more than plain LoRA on linear layers, so it "
                "cannot be joined with the one that is trained. Publish the merged model instead."
            )
        return found

    def write_merged(self, base: Path, target: Path) -> None:
        """In fp32, as an adapter changes most values by less than one step of bfloat16."""
        write_shards(self._merged(SafetensorsFolder(base)), target)

    def _merged(self, files: SafetensorsFolder) -> Iterator[dict[str, torch.Tensor]]:
        names = TensorNames(empty_model(self._config_folder), files.described)
        layers: dict[str | None, list[str]] = defaultdict(list)
        for name in (name for unit in names.units for name in unit):
            layers[layer_of(name)].append(name)
        for members in layers.values():
            # Whatever the adapter's file holds whole has taken its placeholder's place.
            values = {name: self._model.get_parameter(name).detach().float().contiguous() for name in members}
            names.load(files, {name: values[name] for name in members if _is_placeholder(self._model, name)})
            is_untied = self._embedding in values and "tie_word_embeddings" in self.config_changes
            if is_untied:
                values[self._head] = values[self._embedding].clone()
                if _is_placeholder(self._model, self._head) and self._has_own_embedding:
                    names.load(files, {self._embedding: values[self._head]})
            merged = self._merge_into(values)
            head = Conversions(self._model, ()).reverted({self._head: merged.pop(self._head)}) if is_untied else {}
            yield dict(names.to_stored(merged)) | head
        if untrained := files.described.keys() - names.trained.keys():
            yield {name: files.read(name) for name in untrained}

    @torch.no_grad()
    def _merge_into(self, values: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, of_base in values.items():
            is_own = not _is_placeholder(self._model, name)
            _set(self._model, name, self._model.get_parameter(name).float() if is_own else of_base)
        for module in {self._model.get_submodule(name.rpartition(".")[0]) for name in values}:
            for layer in self._layers.get(module, ()):
                layer.merge()
        merged = {name: self._model.get_parameter(name).detach() for name in values}
        for name, tensor in merged.items():
            if not tensor.isfinite().all():
                raise BadInput(f"`model.name`: with the adapter, {name} holds a NaN or an infinity.")
            _set(self._model, name, torch.zeros(()).expand(tensor.shape))
        return merged

    def _saved_rows(self, weight: str) -> int | None:
        """PEFT saves the embedding and the output layer whole where training has added tokens."""
        module = PREFIX + weight.removesuffix("weight")
        saved = (
            self._tensors.get(f"{module}{within}weight") for within in ("", "base_layer.", "token_adapter.base_layer.")
        )
        return next((len(tensor) for tensor in saved if tensor is not None), None)


def _require_mergeable(config: dict[str, Any]) -> None:
    faults = {
        f"is of the type {config.get('peft_type')}, and only LoRA is read": config.get("peft_type") != "LORA",
        f"is for the task {config.get('task_type')}": config.get("task_type") not in (None, "CAUSAL_LM"),
        f"began as {config.get('init_lora_weights')}, which changes the base model too": (
            config.get("init_lora_weights", True) not in _LEAVING_THE_BASE
        ),
        "adds layers": config.get("layer_replication"),
        "acts only on some tokens": config.get("alora_invocation_tokens"),
    }
    for fault, applies in faults.items():
        if applies:
            raise BadInput(f"`model.name`: the adapter {fault}. {_REMEDY}")


def _load(model: Any, folder: Path, tensors: Collection[str]) -> Any:
    failure = "`model.name`: the adapter does not fit the model that it goes on"
    try:
        config = LoraConfig.from_pretrained(str(folder))
        renamed = dict(getattr(model, "_checkpoint_conversion_mapping", {}))
        if is_wrapped(model.config) and any(name.startswith("base_model.model.model.layers.") for name in tensors):
            # It was trained on the language model alone, as AutoModelForCausalLM loads Qwen3.5.
            path = next(name for name, module in model.named_modules() if module is model.get_decoder())
            renamed[r"^model\.(?=layers|embed_tokens|norm)"] = f"{path}."
        adapted = PeftModel(model, config, low_cpu_mem_usage=True)
        options: dict[str, Any] = {"torch_device": "cpu", "low_cpu_mem_usage": True, "strict_adapter_check": "ignore"}
        loaded = adapted.load_adapter(str(folder), "default", key_mapping=renamed, **options)
    except Exception as error:  # PEFT has no one class for files that it cannot use.
        raise BadInput(f"{failure}: {' '.join(str(error).split())[:400]}") from None
    if loaded.missing_keys:
        raise BadInput(f"{failure}: it lacks {some_of(loaded.missing_keys)}.")
    if unplaced := [name for name in loaded.unexpected_keys if not _SPARE_COPY.search(name)]:
        raise BadInput(f"{failure}: there is no place for {some_of(unplaced)}.")
    return adapted


def _set(model: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(owner), own_name, torch.nn.Parameter(value, requires_grad=False))


def _is_placeholder(model: torch.nn.Module, name: str) -> bool:
    """A single zero, repeated."""
    return not any(model.get_parameter(name).stride())
