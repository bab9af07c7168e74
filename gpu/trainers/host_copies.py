"""Moves tensors between a GPU and the host through small pinned buffers.

The GPU reaches only pinned memory at the speed of its link. Pinning a whole optimizer's state would be slow itself,
and torch would round each tensor up to a power of two and never give it back.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import torch

_PIECE_VALUES = 2**24


def copy_across(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """As `target.copy_(source)`, for a contiguous target."""
    if target.is_cuda == source.is_cuda:
        return target.copy_(source)
    targets, sources = target.view(-1).split(_PIECE_VALUES), source.reshape(-1).split(_PIECE_VALUES)
    for piece, values in zip(targets, _each_on_host(sources) if source.is_cuda else sources, strict=True):
        # Converted on the host, so that bfloat16 weights cross at half the size of their masters.
        piece.copy_(
            torch.empty_like(values, dtype=piece.dtype, pin_memory=True).copy_(values) if piece.is_cuda else values
        )
    return target


def host_copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, and in ordinary memory."""
    return copy_across(torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu"), tensor)


def _each_on_host(pieces: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yields short-lived pinned copies. The next piece is transferred while the caller works on this one."""
    stream = torch.cuda.current_stream()
    crossing = ((piece.to("cpu", non_blocking=True), stream.record_event()) for piece in pieces)
    for (copy, arrived), _ in pairwise(chain(crossing, [None])):  # type: ignore[misc]
        arrived.synchronize()
        yield copy
