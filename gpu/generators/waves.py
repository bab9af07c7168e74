"""A `Stream` for backends without continuous batching. Requests added during a batch (a wave) wait for the next."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu.generators.protocol import Request, Sample, SampleId
from grpo.algorithm.rollouts import Sampling


class Waves:
    # Batch shape affects rounding. Waiting for fast tool calls keeps batches, and so runs, reproducible bit for bit.
    patience = 1.0

    def __init__(self, decode: Callable[[Sequence[Request], Sampling], list[list[Sample]]], sampling: Sampling) -> None:
        self._decode, self._sampling = decode, sampling
        self._waiting: dict[tuple[SampleId, ...], Request] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        self._waiting[tuple(sample_ids)] = request

    def advance(self) -> dict[SampleId, Sample]:
        copies = max(map(len, self._waiting))
        wave = sorted(sample_ids for sample_ids in self._waiting if len(sample_ids) == copies)
        results = self._decode([*map(self._waiting.pop, wave)], replace(self._sampling, completions=copies))
        return {
            s: sample
            for sample_ids, row in zip(wave, results, strict=True)
            for s, sample in zip(sample_ids, row, strict=True)
        }
