"""The one check that stands before every destination."""

from pathlib import Path

from transformers import AutoTokenizer

from checkpoints import adapters, model_files
from checkpoints.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from checkpoints.safetensors_index import SINGLE_FILE, stored_tensors
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from grpo.data.images.families import family_of
from grpo.data.images.processor import Processor
from grpo.errors import Damaged

_VALUES_AT_ONCE = 2**22


def require_loadable(folder: Path, called: str | None = None) -> int:
    """Raises `Damaged` unless `folder` is a whole model, or a whole adapter. Returns how many tensors it holds."""
    called = called or str(folder)
    is_adapter = model_files.is_adapter(folder)
    if not (is_adapter or (folder / "config.json").is_file()):
        raise Damaged(f"{called} has no config.json.")
    single_file = ADAPTER_WEIGHTS if is_adapter else SINGLE_FILE
    for shard in {tensor.file for tensor in stored_tensors(folder, single_file).values()}:
        if not shard.resolve().is_relative_to(_home_of(folder)):
            raise Damaged(f"The shard {shard} is a link to a file outside its folder.")
    weights = SafetensorsFolder(folder, single_file)
    (_require_both_factors if is_adapter else _require_every_parameter)(folder, weights, called)
    for name in weights.described:
        if not all(piece.isfinite().all() for piece in weights.read(name).flatten().split(_VALUES_AT_ONCE)):
            raise Damaged(f"{called} is broken: {name} holds a NaN or an infinity.")
    return len(weights.described)


def require_tokenizer(folder: Path) -> None:
    """With the processor, for a model that takes images."""
    if not model_files.has_vocabulary(folder):
        raise Damaged(f"{folder} has no tokenizer: tokenizer.json is missing.")
    try:
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if family_of(folder):
            Processor(folder, {})
    except Exception as error:  # transformers has no one class for files that it cannot use.
        cause = str(error).strip().partition("\n")[0]
        raise Damaged(f"{folder} has a tokenizer or processor that would not load: {cause}") from None


def _require_both_factors(folder: Path, weights: SafetensorsFolder, called: str) -> None:
    """PEFT would only warn of a layer that it finds no tensors for."""
    try:
        config = read_adapter_config(folder)
        rank, targets = config["r"], config["target_modules"]
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{called} has an {ADAPTER_CONFIG} that describes no LoRA adapter: {error!r}.") from None
    layers, tensors = adapters.adapted_layers(weights.described), weights.described
    for target in targets if isinstance(targets, list) else ():
        if not any(f".{layer}".endswith(f".{target}") for layer in layers):
            raise Damaged(f"{called} would not load: it has no tensors for {target}.")
    for a, b in map(adapters.factor_names, layers):
        if a not in tensors or b not in tensors or not tensors[a].shape[:1] == tensors[b].shape[1:] == (rank,):
            raise Damaged(f"{called} would not load: {a} and {b} are no two factors of rank {rank}.")


def _require_every_parameter(folder: Path, weights: SafetensorsFolder, called: str) -> None:
    try:
        architecture = empty_model(folder)
    except Exception as error:  # transformers has no one class for a config that it cannot use.
        cause = str(error).partition("\n")[0]
        raise Damaged(f"{called} has a config.json that describes no causal language model: {cause}") from None
    try:
        TensorNames(architecture, weights.described)
    except Damaged as damage:
        raise Damaged(f"{called} would not load: {damage}.") from None


def _home_of(folder: Path) -> Path:
    """In the Hub's cache, a snapshot's files are links into the cache's own store."""
    folder = folder.resolve()
    return folder.parents[2] if folder.parent.name == "snapshots" else folder
