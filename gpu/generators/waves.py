"""A `Stream` for backends without continuous batching. Requests added during a batch (a wave) wait for the next."""

from collections.abc import Callable, Sequence

from gpu.generators.protocol import Request, Sample, SampleId


class Waves:
    # Batch shape affects rounding. Waiting for fast tool calls keeps batches, and so runs, reproducible bit for bit.
    patience = 1.0

    def __init__(self, decode: Callable[[Sequence[Request]], list[list[Sample]]]) -> None:
        self._decode, self.steps, self.tokens = decode, 0, 0
        self._waiting: dict[tuple[SampleId, ...], Request] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        self._waiting[tuple(sample_ids)] = request

    def advance(self) -> dict[SampleId, Sample]:
        wave = sorted(self._waiting)
        rows = zip(wave, self._decode([*map(self._waiting.pop, wave)]), strict=True)
        found = {one: sample for sample_ids, row in rows for one, sample in zip(sample_ids, row, strict=True)}
        lengths = [len(sample.ids) for sample in found.values()]
        self.steps, self.tokens = self.steps + max(lengths), self.tokens + sum(lengths)
        return found

    def drawn(self) -> dict[SampleId, Sample]:
        """Nothing is under way between two waves."""
        return {}

    def abort(self) -> None:
        self._waiting.clear()
