"""The least time that a step's operations and bytes take, at the best rates that this machine shows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from grpo.algorithm.rollouts import Group
from grpo.planning.architecture import Architecture

_BYTES = 2
# AdamW reads a gradient, reads and writes a weight and two moments in fp32, and writes the weight in bfloat16.
_UPDATE_BYTES = 4 + 3 * 8 + _BYTES


@dataclass(frozen=True)
class Rates:
    operations: float
    bytes: float


def measure_rates(device: str) -> Rates:
    side = 8192 if device == "cuda" else 2048
    # Some CPUs multiply bfloat16 values faster as fp32.
    matrices = [torch.randn(side, side, device=device, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    source, target = torch.ones((2, 2**28), dtype=torch.bfloat16, device=device)
    return Rates(
        2 * side**3 / min(_best_seconds(partial(torch.mm, matrix, matrix.T), device) for matrix in matrices),
        2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device),
    )


def _best_seconds(work, device: str) -> float:
    def seconds() -> float:
        began = time.perf_counter()
        work()
        getattr(torch, device).synchronize()
        return time.perf_counter() - began

    return min(seconds() for _ in range(20))


def floor_seconds(groups: Sequence[Group], model: Architecture, rates: Rates) -> dict[str, float]:
    """For a dense model with tied embeddings. A prompt is computed once, and its cache read once, for its group."""
    head = model.vocabulary * model.width
    body, a_pair = model.parameters - head, 4 * model.layers * model.width
    prompts = np.array([len(group.prompt_ids) for group in groups])
    fed = np.array([[len(c.ids) - 1 for c in group.completions] for group in groups])
    reading = (2 * body * prompts + a_pair * prompts**2 / 2 + 2 * head).sum()
    generate, forward = reading / rates.operations, reading
    for at in range(1, fed.max() + 1):
        rows = (fed >= at).sum(1)
        operations = (rows * (2 * model.parameters + a_pair * (prompts + at))).sum()
        cached = (prompts * (rows > 0) + rows * at).sum() * model.cache_values_per_token
        generate += max(operations / rates.operations, _BYTES * (model.parameters + cached) / rates.bytes)
        forward += operations
    train = 3 * forward / rates.operations + _UPDATE_BYTES * model.parameters / rates.bytes
    return {"generate": generate, "train": train}
