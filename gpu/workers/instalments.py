"""Gives the trainers a step's batch in instalments, so that they can begin while its long groups still decode.

On a CPU the instalments follow from the batch alone, in the order of its ids. So the weights are the same to the last
bit, whether they came early or not. On a GPU, an instalment is whatever has been scored when the trainers are free.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checkpoints.journal.entry import StoredGroup
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.groups import Pending, Result
from gpu.workers.manager import WorkerManager
from grpo.algorithm.batch import filling_a_pass, needs_whole_batch, replica_shares
from grpo.algorithm.rollouts import GroupId
from grpo.algorithm.summaries import GroupSummary
from grpo.clock import awake
from grpo.planning.plan import Plan
from grpo.planning.schedule import Schedule

if TYPE_CHECKING:
    from gpu.trainers.shares import StoredShare
    from gpu.workers.model_worker import ModelWorker


class Instalments:
    def __init__(
        self,
        manager: WorkerManager,
        plan: Plan,
        trainers: ModelWorkerGroup,
        journal: Path,
        step: int,
        on_early_fault: Callable[[Exception], None],
    ) -> None:
        self._manager, self._plan, self._journal, self._on_early_fault = manager, plan, journal, on_early_fault
        self.trainers, self.step = trainers, step
        self._given: dict[GroupId, GroupSummary] = {}
        self._calls: list[Pending[Any]] = []
        self._awaited_since = 0.0

    def offer(self, scored: Collection[StoredGroup]) -> None:
        """Free trainers begin on some of these groups. Once all are there, one call for the rest is faster."""
        if len(scored) == self._plan.recipe.rollout.prompts or not all(call.is_over for call in self._calls[-1:]):
            return
        if self._plan.device == "cpu":
            by_id = enumerate(sorted(scored, key=lambda group: group.summary.id))
            scored = [group for _, group in takewhile(lambda pair: pair[1].summary.id.slot == pair[0], by_id)]
        if groups := self._next_instalment(self._not_given(scored)):
            self._accumulate(groups)

    def finish(self, batch: Sequence[StoredGroup]) -> dict[str, float]:
        """Trains on the rest of the batch, which is in the order of its ids. Returns the step's metrics."""
        self._awaited_since = awake()
        self._wait()
        if any(self._given.get(summary.id, summary) != summary for summary, _ in batch):
            self._given, self._calls = {}, []  # They have been generated or scored again since.
        early = _tokens([*self._given.values()]) / max(_tokens([group.summary for group in batch]), 1)
        while self._plan.device == "cpu" and (groups := self._next_instalment(self._not_given(batch)[:-1])):
            self._accumulate(groups)
            self._wait()
        call = self._submit(self._not_given(batch), lambda own, *arguments: own.train(*arguments))
        self._wait()
        # A replay has no head start, so the time limit is learned from all the calls together.
        self._manager.succeeded("train", awake() - sum(one.ticket.seconds for one in self._calls if one.ticket))
        is_measured = bool(batch) and Schedule(self._plan.recipe).accumulates_early
        return call.results[0] | ({"time/trained_early": early} if is_measured else {})

    def _not_given(self, groups: Collection[StoredGroup]) -> Sequence[StoredGroup]:
        return [group for group in groups if group.summary.id not in self._given]

    def _next_instalment(self, groups: Sequence[StoredGroup]) -> Sequence[StoredGroup]:
        plan = self._plan
        count = filling_a_pass([group.summary for group in groups], plan.recipe, plan.fit.microbatch_tokens)
        if count is None or needs_whole_batch(plan.recipe) or plan.recipe.rollout.staleness:
            return []
        return groups[:count] if plan.device == "cpu" else groups

    def _accumulate(self, groups: Sequence[StoredGroup]) -> None:
        self._submit(groups, lambda own, *arguments: own.accumulate(*arguments), self._after_call)
        self._given |= {summary.id: summary for summary, _ in groups}

    def _submit(
        self,
        groups: Sequence[StoredGroup],
        call: "Callable[[ModelWorker, int, Path, StoredShare | None, int], Result]",
        then: Callable[[Pending[Result]], None] | None = None,
    ) -> Pending[Result]:
        shares, earlier = self._shares(groups), len(self._calls)
        pending = self._manager.submit(
            self.trainers, lambda own, rank: call(own, self.step, self._journal, shares.get(rank), earlier), then
        )
        self._calls.append(pending)
        return pending

    def _after_call(self, call: Pending[None]) -> None:
        if call.fault and not self._awaited_since:  # No stage raises it. New trainers will do the whole step.
            self._on_early_fault(call.fault)

    def _wait(self) -> None:
        last = self._calls[-1:]
        self._manager.wait("train", "train", lambda: [call for call in last if not call.is_over], self._awaited_since)
        if last and last[0].fault:
            raise last[0].fault

    def _shares(self, groups: Sequence[StoredGroup]) -> dict[int, "StoredShare"]:
        """By the rank that reads for its replica."""
        trainer, locations = self._plan.recipe.trainer, {summary.id: location for summary, location in groups}
        size = trainer.workers
        readers = {trainer.megatron.replica_of(rank, size): rank for rank in reversed(range(size))}
        return {
            readers[replica]: [[(part, locations[part.id]) for part in parts] for parts in share]
            for replica, share in enumerate(replica_shares([group.summary for group in groups], self._plan.recipe))
        }


def _tokens(groups: Sequence[GroupSummary]) -> int:
    return sum(completion.tokens for group in groups for completion in group.completions)
