"""A `Stream` for a decoder whose batch takes new requests between any two tokens."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from gpu.generators.decoding import Batch
from gpu.generators.protocol import Request, Sample, SampleId

Context = Callable[[], AbstractContextManager[object]]


class ContinuousBatch:
    patience = 0.0

    def __init__(
        self, new_batch: Callable[[], Batch[SampleId]], most_rows: int, in_use: Context, in_a_pass: Context
    ) -> None:
        """The model is `in_use` from a batch's first request to its end. That takes longer to set up than a pass."""
        self._new_batch, self._most_rows, self._in_use, self._in_a_pass = new_batch, most_rows, in_use, in_a_pass
        self._batch, self._held = new_batch(), ExitStack()
        self._waiting: dict[tuple[SampleId, ...], Request] = {}
        self.steps = self.tokens = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._batch)

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        self._waiting[tuple(sample_ids)] = request

    def advance(self) -> dict[SampleId, Sample]:
        with self._in_a_pass():
            if not self._batch:
                self._held.enter_context(self._in_use())
            if joining := self._joining():
                self._batch.add(joining)
            self.steps, self.tokens = self.steps + 1, self.tokens + len(self._batch)
            finished = self._batch.step()
        if not self._batch:
            self._release()
        return finished

    def drawn(self) -> dict[SampleId, Sample]:
        return self._batch.drawn()

    def abort(self) -> None:
        self._waiting.clear()
        self._release()

    def _joining(self) -> dict[tuple[SampleId, ...], Request]:
        joining, room = {}, self._most_rows - len(self._batch)
        for sample_ids in sorted(self._waiting):
            if (room := room - len(sample_ids)) < 0:
                break
            joining[sample_ids] = self._waiting.pop(sample_ids)
        return joining

    def _release(self) -> None:
        self._batch = self._new_batch()
        self._held.close()
