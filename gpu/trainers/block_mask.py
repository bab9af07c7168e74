"""Flex attention's mask for packed trees, built from their offsets.

torch's `create_block_mask` would test every pair of tokens, and compiling that takes minutes for a long row.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks

from grpo.algorithm.packing import Segment

BLOCK = 128
"""Tokens along each side of a block. The kernel skips empty blocks, and applies no mask inside full ones."""


def block_mask_of(
    segments: Sequence[Segment], length: int, device: torch.device, window: int | None = None
) -> BlockMask:
    """`length` is a multiple of `BLOCK`. Tokens past the trees pad the row to it, and each sees only itself."""
    # All that follows a token lies right behind it. So it is seen from its own place up to one end.
    ends, places = np.arange(1, length + 1, dtype=np.int32), np.zeros(length, np.int32)
    subtree_ends: dict[int | None, int] = {}
    for at, (start, size, parent, position) in reversed([*enumerate(segments)]):
        ends[start : start + size] = end = subtree_ends.get(at, start + size)
        places[start : start + size] = position + np.arange(size)
        subtree_ends.setdefault(parent, end)
    block_starts, by_block = np.arange(0, length, BLOCK)[:, None], ends.reshape(-1, BLOCK)
    used, full = by_block.max(1) > block_starts, np.tril(by_block.min(1) >= block_starts + BLOCK, -1)
    seen_until = torch.tensor(ends, device=device)

    def sees(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < seen_until[key])

    rule: Callable[..., torch.Tensor] = sees
    if window:
        first, last = places.reshape(-1, BLOCK).min(1), places.reshape(-1, BLOCK).max(1)
        used &= first[:, None] - last < window
        full &= last[:, None] - first < window
        rule = and_masks(sees, _within(window, torch.tensor(places, device=device)))
    mask: BlockMask = BlockMask.from_kv_blocks(*_listed(np.tril(used) & ~full), *_listed(full), BLOCK, rule).to(device)
    return mask


def _within(window: int, positions: torch.Tensor) -> Callable[..., torch.Tensor]:
    return lambda batch, head, query, key: positions[query] - positions[key] < window


def _listed(blocks: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """`BlockMask`'s format: for each query block, its count of key blocks, and indices with the used ones first."""
    counts, numbers = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return torch.from_numpy(counts).int()[None, None], torch.from_numpy(numbers).int()[None, None]
