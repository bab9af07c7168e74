"""Flex attention's mask for packed trees, built from their offsets.

torch's `create_block_mask` would test every pair of tokens, and compiling that takes minutes for a long row.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks

from grpo.algorithm.packing import Shapes

BLOCK = 128
"""Tokens along each side of a block. The kernel skips empty blocks, and applies no mask inside full ones."""


def block_mask_of(shapes: Shapes, length: int, device: torch.device, window: int | None = None) -> BlockMask:
    """`length` is a multiple of `BLOCK`. Tokens past the trees pad the row to it, and each sees only itself."""
    bounds = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    used, full = np.eye(length // BLOCK, dtype=bool), np.zeros((length // BLOCK,) * 2, bool)
    end = 0
    for prompt, branches in shapes:
        root, sizes = end, [size for size in branches if size]
        for size in (prompt, *sizes):
            bounds[:, end : end + size] = [[root], [root + prompt], [end]]
            used[_touched(end, size), _touched(end, size)] = full[_covered(end, size), _covered(end, size)] = True
            end += size
        used[_touched(root, end - root), _touched(root, prompt)] = True
        full[_covered(root, end - root), _covered(root, prompt)] = True
        # The first branch follows its prompt without a gap, so a block that holds some of each can be full too.
        trunk = _covered(root, prompt + sum(sizes[:1]))
        full[trunk, trunk] = True
    full = np.tril(full, -1)
    prompt_start, prompt_end, branch_start = (torch.tensor(row, device=device) for row in bounds)

    def sees(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        in_prompt = (key >= prompt_start[query]) & (key < prompt_end[query])
        return (key <= query) & (in_prompt | (key >= branch_start[query]))

    rule: Callable[..., torch.Tensor] = sees
    if window:
        # A token's position is its distance from its prompt's start, without the branches before its own.
        places = np.arange(length, dtype=np.int32) - bounds[0] - (bounds[2] - bounds[1]).clip(0)
        first, last = places.reshape(-1, BLOCK).min(1), places.reshape(-1, BLOCK).max(1)
        used &= first[:, None] - last < window
        full &= last[:, None] - first < window
        rule = and_masks(sees, _within(window, torch.tensor(places, device=device)))
    mask: BlockMask = BlockMask.from_kv_blocks(*_listed(np.tril(used) & ~full), *_listed(full), BLOCK, rule).to(device)
    return mask


def _within(window: int, positions: torch.Tensor) -> Callable[..., torch.Tensor]:
    return lambda batch, head, query, key: positions[query] - positions[key] < window


def _touched(start: int, size: int) -> slice:
    return slice(start // BLOCK, -(-(start + size) // BLOCK))


def _covered(start: int, size: int) -> slice:
    return slice(-(-start // BLOCK), (start + size) // BLOCK)


def _listed(blocks: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """`BlockMask`'s format: for each query block, its count of key blocks, and indices with the used ones first."""
    counts, numbers = blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable")
    return torch.from_numpy(counts).int()[None, None], torch.from_numpy(numbers).int()[None, None]
