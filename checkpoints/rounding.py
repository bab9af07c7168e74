"""Rounds fp32 weights to a narrower type, and keeps what they have learned.

Training moves most weights by far less than one step of bfloat16. Rounded to the nearest, they would all go back to the
base model's values. Here, a weight that has gone a tenth of the way to the next value reaches it one time in ten.
Only integer arithmetic is used, so every device gets the same result.
"""

import functools

import numpy as np
import torch

from grpo.config.recipe import Rounding

_BFLOAT16_STEP = 2**16
"""In steps of fp32."""
# Its multiples, modulo the step, are spread as evenly as any can be: it is the step over the golden ratio.
_EVEN_SPREAD = 40503
# A prime, so that the noise does not repeat from one row of a matrix to another.
_NOISE_LENGTH = 4_194_301
_VALUES_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}


def compute_copy(master: torch.Tensor, dtype: torch.dtype, rounding: Rounding) -> torch.Tensor:
    """What the passes compute with, for a master weight.

    Between each two neighbours in bfloat16 there is a fixed threshold, and the thresholds are spread evenly. So the
    result depends on the value alone, and every backend, any number of workers and publication all find the same.
    """
    if dtype != torch.bfloat16 or rounding == "nearest":
        return master.to(dtype)
    copy, size = torch.empty(master.shape, dtype=dtype, device=master.device), _VALUES_AT_ONCE[master.device.type]
    pieces = master.reshape(-1).view(torch.int32).split(size)
    for target, bits in zip(copy.view(-1).view(torch.int16).split(size), pieces, strict=True):
        offset = (bits >> 16).mul_(_EVEN_SPREAD).bitwise_and_(_BFLOAT16_STEP - 1)
        target.copy_(offset.add_(bits).bitwise_right_shift_(16))
    return copy


def rounded_without_bias(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """For a whole fp32 tensor. Each position has a fixed threshold of its own, so tied tensors stay equal."""
    step = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    if step <= 1:
        return exact.to(dtype)
    noise = _noise(exact.device)
    rounded, pieces = torch.empty(exact.shape, dtype=dtype, device=exact.device), exact.reshape(-1).view(torch.int32)
    for target, bits in zip(rounded.view(-1).split(_NOISE_LENGTH), pieces.split(_NOISE_LENGTH), strict=True):
        target.copy_((noise[: len(bits)] & (step - 1)).add_(bits).bitwise_and_(-step).view(torch.float32))
    return rounded


@functools.cache
def _noise(device: torch.device) -> torch.Tensor:
    """NumPy keeps this stream the same across releases."""
    draws = np.random.PCG64(0).random_raw(_NOISE_LENGTH) % _BFLOAT16_STEP
    return torch.from_numpy(draws.astype(np.int32)).to(device)
