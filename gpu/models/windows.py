"""A stand-in for transformers' masks that says only how far back a layer sees.

A model makes its masks through the attention that is in force, and hands each layer its own. So it is the model that
tells which layers have a window, whatever its config calls that.
"""

from typing import Any

import torch


def window_mask(local_size: int | None = None, **_: Any) -> torch.Tensor | None:
    """A tensor without values, since some models slice their masks."""
    return torch.empty((0, 0, 0, local_size)) if local_size else None


def is_window_mask(mask: Any) -> bool:
    return mask is None or (torch.is_tensor(mask) and mask.shape[:-1] == (0, 0, 0))


def window_of(mask: torch.Tensor | None) -> int | None:
    return None if mask is None else mask.shape[-1]
