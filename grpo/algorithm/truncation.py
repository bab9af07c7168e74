"""top-k and top-p, for the generator and the trainer alike. The rules are vLLM's."""

import torch

# A nucleus is nearly always small, and sorting a whole vocabulary is what takes the time.
_FIRST_WIDTH = 256
_WIDENING = 16


def kept_tokens(logits: torch.Tensor, top_p: float, top_k: int | None) -> torch.Tensor:
    """A mask. top-k keeps all that tie with its last token, and top-p then acts on what top-k has left."""
    kept = torch.ones_like(logits, dtype=torch.bool)
    if top_k and top_k < logits.shape[-1]:
        kept = logits >= logits.topk(top_k).values[:, -1:]
    if top_p < 1:
        kept &= _nucleus(logits.masked_fill(~kept, -torch.inf).softmax(-1), top_p, _FIRST_WIDTH)
    return kept


def _nucleus(probabilities: torch.Tensor, top_p: float, width: int) -> torch.Tensor:
    likeliest, ids = probabilities.topk(min(width, probabilities.shape[-1]))
    mass = likeliest.cumsum(-1)
    kept = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, ids, mass - likeliest < top_p)
    if width < probabilities.shape[-1] and (wider := mass[:, -1] < top_p).any():
        kept[wider] = _nucleus(probabilities[wider], top_p, width * _WIDENING)
    return kept
