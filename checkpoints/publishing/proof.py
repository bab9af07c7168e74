"""Shows that a written model is the one that was trained: by its tensors and, if it can be loaded, by what it says."""

import math
from pathlib import Path

import numpy as np
import psutil
import torch

from checkpoints.host_memory import memory_limit
from checkpoints.model_config import pretrained_model
from checkpoints.model_files import ADAPTER_WEIGHTS
from checkpoints.publishing.publishable import Publishable
from checkpoints.safetensors_index import SINGLE_FILE
from checkpoints.store import Manifest
from checkpoints.tensor_files import SafetensorsFolder, checksum
from grpo.algorithm.parity import rounding_limit, typical_gap
from grpo.algorithm.truncation import kept_tokens
from grpo.errors import Damaged

MOST_LOADED = 4 * 10**9
"""Parameters. Of a larger model, tensors with about as many values are compared."""
# While transformers widens a model to fp32, the files' own copy is in memory too.
_BYTES_TO_LOAD = 8
_FAR_BETTER = 4
_MOST_OF_THE_UPDATE_LOST = 0.1
_VALUES_AT_ONCE = 2**20


def prove(model: Publishable, folder: Path, *, may_load: bool = True) -> str:
    """Raises `Damaged`, or says in a sentence what was compared."""
    _require_the_trainers_values(model)
    by_tensors = _compare_tensors(model, folder)
    manifest, whole = model.manifest, model.adapted if model.is_adapter else folder
    if not (may_load and manifest and manifest.witness.samples and whole):
        return by_tensors
    parameters = sum(tensor.numel() for tensor in SafetensorsFolder(whole).described.values())
    if parameters > min(MOST_LOADED, min(psutil.virtual_memory().available, memory_limit()) / _BYTES_TO_LOAD):
        return f"{by_tensors} It is too large to load here."
    try:
        of_base = _gap(manifest, model.base) if model.base else None
    except Exception as error:  # Some architectures run only on a GPU.
        return f"{by_tensors} transformers cannot run the base model on this CPU: {type(error).__name__}."
    own = _gap(manifest, whole, adapter=folder if model.is_adapter else None)
    found = f"Its log-probabilities are {own:.2g} nats a token from the trainer's"
    found += "." if of_base is None else f", and the base model's are {of_base:.2g}."
    # A run that has moved the model less than rounding does cannot tell the two apart this way.
    is_exact = manifest.dtype == "float32" and _is_exact(model, folder)
    rounding = rounding_limit(manifest.recipe, "float32" if is_exact else "bfloat16")
    if own <= (of_base or 0) / _FAR_BETTER:
        return f"{by_tensors} {found}"
    if not own <= max(rounding, manifest.recipe.algorithm.max_logprob_gap or 0):
        raise Damaged(f"The model from {model.origin} is not the one that was trained. {found}")
    return f"{by_tensors} {found}" + " That is within rounding, so only the tensors tell." * (of_base is not None)


def _require_the_trainers_values(model: Publishable) -> None:
    checksums = model.manifest.witness.checksums if model.manifest else {}
    for name in sorted(checksums.keys() & model.computed.keys()):
        if checksum(model.exact(name, model.computed[name])) != checksums[name]:
            raise Damaged(f"The model from {model.origin} is not the one that was trained: its {name} is another.")


def _weights_in(model: Publishable, folder: Path) -> SafetensorsFolder:
    return SafetensorsFolder(folder, ADAPTER_WEIGHTS if model.is_adapter else SINGLE_FILE)


def _is_exact(model: Publishable, folder: Path) -> bool:
    written = _weights_in(model, folder).described
    return all(written[name].dtype == torch.float32 for name in model.computed or written)


def _compare_tensors(model: Publishable, folder: Path) -> str:
    """Each value must be a neighbour of the exact one, and together they must have moved as far from the base model."""
    written = _weights_in(model, folder)
    base = SafetensorsFolder(model.base) if model.base and not model.is_adapter else None
    names = sorted(model.computed or model.dtypes)
    names = names[:: math.ceil(sum(written.described[name].numel() for name in names) / MOST_LOADED)]
    sums = torch.zeros(3, dtype=torch.float64)
    for name in names:
        found = written.read(name)
        exact = model.exact(name, found.dtype)
        if torch.equal(exact, found):
            continue
        if exact.dtype == found.dtype:
            raise Damaged(f"The model from {model.origin} was written with other values in {name}.")
        kind, first = torch.finfo(found.dtype), base.read(name) if base else exact
        for pieces in zip(*(t.flatten().split(_VALUES_AT_ONCE) for t in (found, exact, first)), strict=True):
            ours, wanted, start = (piece.double() for piece in pieces)
            error, update, step = ours - wanted, wanted - start, wanted.abs().clamp(min=kind.tiny) * kind.eps
            if (error.abs() > step).any():
                raise Damaged(f"The model from {model.origin} was written with other values in {name}.")
            variance = update.square() * step * update.abs().minimum(step)
            sums += torch.stack([(error * update).sum(), update.square().sum(), variance.sum()])
    bias, size, chance = sums.tolist()
    if abs(bias) > _MOST_OF_THE_UPDATE_LOST * size + 5 * math.sqrt(chance):
        raise Damaged(f"Rounding has left the model from {model.origin} with {1 + bias / size:.0%} of its update.")
    rounded = f", and rounding has kept {1 + bias / size:.0%} of the update" if size else ""
    return f"{len(names):,} of its tensors were read back and compared{rounded}."


@torch.no_grad()
def _gap(manifest: Manifest, folder: Path, adapter: Path | None = None) -> float:
    """In nats a token, between the trainer and plain transformers."""
    model: torch.nn.Module = pretrained_model(folder, torch.float32)
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    sampling, gaps = manifest.recipe.rollout, []
    for sample in manifest.witness.samples:
        ids = torch.tensor(sample.ids)[:, None]
        logits = model(input_ids=torch.tensor([sample.prompt_ids + sample.ids]), use_cache=False).logits
        logits = logits[0, len(sample.prompt_ids) - 1 : -1] / sampling.temperature
        if sampling.top_k or sampling.top_p < 1:
            logits[~kept_tokens(logits, sampling.top_p, sampling.top_k).scatter_(1, ids, True)] = -torch.inf
        gaps.append(logits.log_softmax(-1).gather(1, ids)[:, 0].numpy() - sample.logprobs)
    return typical_gap(np.concatenate(gaps))
