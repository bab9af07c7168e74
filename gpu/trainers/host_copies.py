"""Moves tensors between a GPU and the host through small pinned buffers.

The GPU reaches only pinned memory at the speed of its link. Pinning a whole optimizer's state would be slow itself,
and torch would round each tensor up to a power of two and never give it back.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import torch

_PIECE_VALUES = 2**24


def each_on_host(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Pinned copies of a GPU's tensors, for short use. The next one crosses while the caller works on the last."""
    crossing: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def arrived() -> torch.Tensor:
        copy, done = crossing.popleft()
        done.synchronize()
        return copy

    for tensor in tensors:
        if not tensor.is_cuda:
            yield tensor
            continue
        crossing.append((tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()))
        if len(crossing) > 1:
            yield arrived()
    if crossing:
        yield arrived()


def copy_across(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """As `target.copy_(source)`, for a contiguous target."""
    if target.is_cuda == source.is_cuda:
        return target.copy_(source)
    targets, sources = target.view(-1).split(_PIECE_VALUES), source.reshape(-1).split(_PIECE_VALUES)
    for piece, values in zip(targets, each_on_host(sources), strict=True):
        # Converted on the host, so that bfloat16 weights cross at half the size of their masters.
        piece.copy_(
            torch.empty_like(values, dtype=piece.dtype, pin_memory=True).copy_(values) if piece.is_cuda else values
        )
    return target


def host_copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Contiguous, and in ordinary memory."""
    return copy_across(torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu"), tensor)
