"""A refit as the flow sees it: prepare, transfer and finish. The weights move between the workers."""

import uuid
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu.refit.messages import Bucket
from gpu.workers.groups import Pending, WorkerGroup
from gpu.workers.manager import WorkerManager
from gpu.workers.rendezvous import GroupRank
from grpo.errors import RefitFailed, some_of
from grpo.planning.plan import Plan

if TYPE_CHECKING:
    from gpu.workers.model_worker import ModelWorker

ModelWorkerGroup = WorkerGroup["ModelWorker"]


class Refits:
    def __init__(self, manager: WorkerManager, plan: Plan) -> None:
        self._manager, self._is_colocated, self._engine_size = manager, plan.request.colocated, plan.engine_size
        self._members: list[ModelWorkerGroup] = []
        self._group_name = ""

    def refit(self, trainers: ModelWorkerGroup, engines: list[ModelWorkerGroup]) -> None:
        """Gives the engines the trainers' version. After a fault, the workers that are still alive can try again."""
        if self._members != [trainers, *engines]:
            self._members, self._group_name = [trainers, *engines], f"refit {uuid.uuid4().hex[:8]}"
        for engine in engines:
            engine.version, engine.is_refitting = None, True
        under_way: list[Pending[Any]] = []
        try:
            self._transfer(trainers, engines, under_way)
        except Exception:
            self._members = []
            with suppress(Exception):  # The first fault is the one to report.
                self._abort(under_way)
            raise
        # Only now has the trainer freed the bucket and what it gathered, which leaves room for the engines' caches.
        self._manager.call_each("refit", engines, lambda engine, _: engine.finish_refit())
        for engine in engines:
            engine.version, engine.is_refitting = trainers.version, False

    def _transfer(
        self, trainers: ModelWorkerGroup, engines: list[ModelWorkerGroup], under_way: list[Pending[Any]]
    ) -> None:
        manager, version, folder = self._manager, trainers.version, self._manager.reservation.rendezvous_folder
        assert version is not None
        senders = len(engines) * self._engine_size if self._is_colocated else 1
        buckets = manager.call(
            "refit", trainers, lambda trainer, rank: trainer.prepare_sending(version, rank < senders, folder)
        )
        names = manager.call_each("refit", engines, lambda engine, _: engine.prepare_receiving(version))[0][0]
        if not names:
            raise RefitFailed("None of the generator's tensors can be read back, so the refit cannot be verified.")
        place = partial(self._place, buckets[0], len(engines) * self._engine_size)
        sending = manager.submit(
            trainers, lambda trainer, rank: trainer.send_weights(*((None, None) if rank else (place(0), names)))
        )
        receiving = [self._submit_receiving(engine, buckets, place) for engine in engines]
        under_way += [sending, *receiving]
        manager.finish("refit", under_way)
        ours = sending.results[0]
        if ours is None or any(None in pending.results for pending in receiving):
            raise ConnectionError("The connection between the trainer and an engine broke during a refit.")
        for pending in receiving:
            pieces = zip(*filter(None, pending.results), strict=True)
            if stale := [name for name, own in zip(names, pieces, strict=True) if not _adds_up(own, ours[name])]:
                raise RefitFailed(f"After the refit, the generator's {some_of(stale)} differ from the trainer's.")

    def _submit_receiving(
        self, engine: ModelWorkerGroup, buckets: list[Bucket | None], place: "partial[GroupRank | None]"
    ) -> Pending[list[int] | None]:
        def receive(worker: "ModelWorker", rank: int) -> list[int] | None:
            rank += engine.index * self._engine_size
            bucket = buckets[rank if self._is_colocated else 0]
            assert bucket
            return worker.receive_weights(bucket, place(1 + rank))

        return self._manager.submit(engine, receive)

    def _place(self, bucket: Bucket | None, receivers: int, rank: int) -> GroupRank | None:
        """In the broadcast's group, if there is one."""
        assert bucket
        return None if self._is_colocated else GroupRank(rank, 1 + receivers, bucket.rendezvous, self._group_name)

    def _abort(self, under_way: list[Pending[Any]]) -> None:
        waiting = [pending for pending in under_way if not pending.is_over]
        aborts = [self._manager.submit(p.group, lambda worker, _: worker.abort_refit(), lane="urgent") for p in waiting]
        self._manager.wait("refit", "abort", lambda: [p for p in (*waiting, *aborts) if not p.is_over])


def _adds_up(pieces: tuple[int, ...], checksum: int) -> bool:
    """The ranks of an engine each hold the whole tensor, or each a part of it."""
    return set(pieces) == {checksum} or sum(pieces) == checksum
