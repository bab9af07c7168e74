"""Finds where a model's config.json contradicts its tensors. The tensors decide.

Left alone, transformers, FSDP2, Megatron and vLLM would each settle such a contradiction in another way.
"""

from typing import Any

import torch
from transformers import PreTrainedModel

from checkpoints.dequantizing import DequantizedFolder
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.weight_conversion import Conversions
from grpo.errors import Damaged

_VALUES_AT_ONCE = 2**24


def config_changes(model: PreTrainedModel, files: SafetensorsFolder | DequantizedFolder) -> dict[str, Any]:
    embedding, head = map(Conversions(model, files.described).unchanged.get, embedding_and_head(model))
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    if embedding and not head and not is_tied:
        raise Damaged(
            "it has no output layer, and its config.json does not tie that to the embedding. "
            "If it was trained tied, set `tie_word_embeddings` to true there"
        )
    changes: dict[str, Any] = {}
    rows = {len(files.described[name]) for name in (embedding, head) if name}
    if len(rows) == 1 and rows != {len(model.get_input_embeddings().weight)}:
        (changes["vocab_size"],) = rows
    if is_tied and embedding and head and not _are_equal(files.read(embedding), files.read(head)):
        changes["tie_word_embeddings"] = False
    return changes


def embedding_and_head(model: PreTrainedModel) -> tuple[str, str]:
    """The names of their weights."""
    names = {module: name for name, module in model.named_modules()}
    return f"{names[model.get_input_embeddings()]}.weight", f"{names[model.get_output_embeddings()]}.weight"


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    pieces = zip(*(tensor.flatten().split(_VALUES_AT_ONCE) for tensor in (first, second)), strict=True)
    return first.shape == second.shape and all(torch.equal(a.float(), b.float()) for a, b in pieces)
