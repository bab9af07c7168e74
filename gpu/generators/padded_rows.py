"""Requests as the rows of one tensor, padded on the left, for the decoders in which each row has its own prompt."""

from collections.abc import Sequence

import numpy as np
import torch

from gpu.generators.decoding import Decoder
from gpu.generators.protocol import Request
from gpu.models.vision import Shown
from grpo.algorithm.rollouts import Sampling


class PaddedRows:
    def __init__(self, requests: Sequence[Request], device: torch.device) -> None:
        self._requests, self._width = requests, max(len(request.prompt_ids) for request in requests)
        rows = [np.pad(one.prompt_ids, (self._width - len(one.prompt_ids), 0), constant_values=-1) for one in requests]
        ids = torch.from_numpy(np.stack(rows))
        self.ids, self.mask = ids.long().clamp(min=0).to(device), (ids >= 0).long().to(device)

    @property
    def shown(self) -> list[Shown]:
        return [
            Shown(row * self._width - len(request.prompt_ids), row * self._width, request.prompt_ids, request.pixels)
            for row, request in enumerate(self._requests, 1)
            if request.pixels
        ]

    def fan_out(self, decoder: Decoder, sampling: Sampling) -> Sequence[np.ndarray | None]:
        """After the pass over the rows, repeats each for its request's copies. Returns what `Decoder.read` does."""
        requests = self._requests
        experts: Sequence[np.ndarray | None] = [None] * len(requests)
        if sampling.records_experts:
            padded = decoder.experts(len(requests), self._width).short().cpu().numpy()
            experts = [row[-len(one.prompt_ids) :] for row, one in zip(padded, requests, strict=True)]
        rows = [at for at, request in enumerate(requests) for _ in range(request.copies)]
        decoder.keep(torch.tensor(rows, device=decoder.device))
        return experts
