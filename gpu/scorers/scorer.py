"""Runs every reward on the groups that it is given, and tries failed calls again."""

import hashlib
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from checkpoints.journal.score_log import ScoreLog
from gpu.scorers.limits import ASYNC_CONCURRENCY, BatchOutcome, FailedCall, ScoredGroup, share_of
from gpu.scorers.pool import Call, Runner, RunnerPool, advance
from grpo.algorithm.rollouts import Score
from grpo.clock import awake
from grpo.data.problems import Problem
from grpo.errors import BadInput, RewardFailed
from grpo.rewards.arguments import Caller, Reply, ScoringContext
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.code import RewardCode
from grpo.rewards.functions import Signature
from grpo.rewards.results import Failure, RewardResult
from grpo.rewards.totals import total_score

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 60.0
# Calls that are under way when another stops the batch are paid for, so their scores are worth a short wait.
_LAST_CALLS_SECONDS = 20.0


@dataclass(frozen=True)
class ToScore:
    """One group."""

    name: str
    """Tells it from all others of the run."""
    problem: Problem
    replies: list[Reply]


@dataclass(frozen=True)
class Scored:
    scores: list[list[Score]]
    warnings: list[str]


@dataclass(eq=False)
class _Job:
    """One reward's work on one reply, or on one group."""

    caller: Caller
    function: str
    """The label of its definition."""
    replies: list[Reply]
    key: str
    tries: int = 0
    results: list[RewardResult] | None = None


@dataclass(eq=False)
class _OpenGroup:
    given: ToScore
    jobs: list[_Job]
    log: ScoreLog
    context: ScoringContext
    calls: dict[Call, _Job] = field(default_factory=dict)
    """Those without a final outcome."""
    aborted_at: float | None = None


class Scorer:
    def __init__(self, code: RewardCode, processes: int, rank: int = 0, scorers: int = 1) -> None:
        """It is one of that many `scorers`, which share each reward's `concurrency`."""
        self._code, self._fingerprints = code, code.fingerprints
        shared = RunnerPool(code.definitions, processes)
        signatures = _read_signatures(code, shared) if code.definitions else {}
        try:
            self.callers = {
                data_set: [Caller(reward, signatures[code.definitions[at].label]) for at, reward in own]
                for data_set, own in code.of_sets.items()
            }
        except BadInput:
            shared.close()
            raise
        self._pools: dict[str, RunnerPool] = {}
        for reward, definition in zip(code.rewards, code.definitions, strict=True):
            concurrency, signature = (
                share_of(reward.concurrency or ASYNC_CONCURRENCY, rank, scorers),
                signatures[definition.label],
            )
            if signature.is_async:
                self._pools[definition.label] = RunnerPool([definition], 1, concurrency)
            elif reward.concurrency or signature.holds_a_model:
                self._pools[definition.label] = RunnerPool([definition], concurrency if reward.concurrency else 1)
            else:
                self._pools[definition.label] = shared
        shared.definitions = [definition for definition in code.definitions if self._pools[definition.label] is shared]
        if shared not in self._pools.values():
            shared.close()
        self._groups: list[_OpenGroup] = []
        self._owners: dict[Call, _OpenGroup] = {}
        self._retries: dict[Call, float] = {}
        """Failed calls, and when each is tried again."""

    @property
    def is_busy(self) -> bool:
        return bool(self._groups)

    def submit(self, group: ToScore, context: ScoringContext, log: ScoreLog) -> None:
        """What `log` holds is not computed again, and each new result is added to it at once."""
        self._groups.append(opened := _OpenGroup(group, self._jobs(group), log, context))
        for job in opened.jobs:
            job.results, reward = log.get(job.key), job.caller.reward
            if job.results is None:
                count = len(job.replies) if job.caller.signature.takes_groups else None
                arguments = job.caller.arguments(group.problem, job.replies, context)
                call = Call(job.function, arguments, count, reward.timeout)
                opened.calls[call], self._owners[call] = job, opened
                self._pools[call.label].waiting.append(call)

    def advance(self) -> list[ScoredGroup | FailedCall]:
        """Returns the groups that are finished, and the calls that have failed. With neither, it waits a moment."""
        reports: list[ScoredGroup | FailedCall] = []
        for call in [call for call, due in self._retries.items() if due <= awake()]:
            del self._retries[call]
            self._pools[call.label].waiting.appendleft(call)
        for call, outcome in advance(list(dict.fromkeys(self._pools.values()))) if self._owners else ():
            if (group := self._owners.get(call)) is None:  # Its group was given up.
                continue
            job = group.calls[call]
            if not isinstance(outcome, Failure):
                job.results = outcome
                group.log.add(job.key, outcome)
            elif group.aborted_at is None and self._will_retry(call, job, outcome):
                continue
            else:
                description = job.caller.describe(outcome, group.given.problem, job.replies)
                reports.append(FailedCall(group.given.name, call.label, len(job.replies), outcome.kind, description))
            del group.calls[call], self._owners[call]
        overdue = awake() - _LAST_CALLS_SECONDS
        for group in [group for group in self._groups if not group.calls or (group.aborted_at or math.inf) < overdue]:
            self._groups.remove(group)
            for call in group.calls:
                del self._owners[call]
            reports.append(self._report(group))
        return reports

    def abort(self, names: Collection[str]) -> None:
        """No further call is begun for those groups. `advance` reports each, without scores, when its calls end."""
        for group in (group for group in self._groups if group.given.name in names):
            group.aborted_at = awake()
        running = {call for pool in self._pools.values() for r in pool.runners for call, _ in r.running.values()}
        dropped = {call for call, group in self._owners.items() if group.aborted_at and call not in running}
        for call in dropped:
            del self._owners.pop(call).calls[call]
            self._retries.pop(call, None)
        for pool in self._pools.values():
            pool.waiting = deque(call for call in pool.waiting if call not in dropped)

    def score(self, groups: Sequence[ToScore], context: ScoringContext, log: ScoreLog | None = None) -> Scored:
        """A whole batch, on this scorer alone."""
        outcome = BatchOutcome(self._code.by_label, sum(len(g.replies) for g in groups))
        try:
            for group in groups:
                self.submit(group, context, log or ScoreLog())
            while self.is_busy:
                for report in self.advance():
                    outcome.add(report)
        except RewardFailed:
            self.abort({group.name for group in groups})
            while self.is_busy:
                self.advance()
            self.close()
            raise
        return Scored([outcome.scores[group.name] for group in groups], outcome.warnings)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _jobs(self, group: ToScore) -> list[_Job]:
        asked = repr((group.name, group.problem.messages, group.problem.answer, bool(group.problem.answer_column)))
        asked += repr([reply.episode for reply in group.replies]).replace("failure=", "loss=")  # As in format 1.
        content = hashlib.sha256(asked.encode() + b"\0".join(r.ids.tobytes() for r in group.replies)).hexdigest()
        data_set = group.problem.set
        return [
            _Job(caller, label, replies, f"{label} {self._fingerprints[place]} {content[:24]} {at}")
            for caller, (place, _) in zip(self.callers[data_set], self._code.of_sets[data_set], strict=True)
            for label in [self._code.definitions[place].label]
            for at, replies in enumerate(
                [group.replies] if caller.signature.takes_groups else [[reply] for reply in group.replies]
            )
        ]

    def _will_retry(self, call: Call, job: _Job, failure: Failure) -> bool:
        retries = job.caller.reward.retries
        # A process may have been killed or frozen from outside, and that must not change the run's result.
        if failure.kind == "wrong type" or job.tries >= max(retries, failure.kind in ("timeout", "crash")):
            return False
        backoff = min(_FIRST_BACKOFF_SECONDS * 2**job.tries, _LONGEST_BACKOFF_SECONDS) if retries else 0
        job.tries, self._retries[call] = job.tries + 1, awake() + backoff
        return True

    def _report(self, group: _OpenGroup) -> ScoredGroup:
        if group.aborted_at:
            return ScoredGroup(group.given.name, None, [], [])
        results: dict[Reply, list[RewardResult | None]] = {reply: [] for reply in group.given.replies}
        for job in group.jobs:
            for at, reply in enumerate(job.replies):
                results[reply].append(job.results[at] if job.results else None)
        built_in = (job for job in group.jobs if job.caller.reward.name in BUILT_IN)
        rewards = [caller.reward for caller in self.callers[group.given.problem.set]]
        return ScoredGroup(
            group.given.name,
            [
                total_score(rewards, reply, own, keeps_answer=group.context.keeps_answers)
                for reply, own in results.items()
            ],
            [job.caller.reward.label for job in built_in for one in job.results or () if "gave_up" in one.details],
            [
                f"On {group.given.problem.origin}, {r.episode.failure}"
                for r in results
                if r.episode and r.episode.failure
            ],
        )


def _read_signatures(code: RewardCode, pool: RunnerPool) -> dict[str, Signature]:
    pool.runners.append(runner := Runner(code.definitions))
    try:
        while (signatures := runner.signatures) is None:
            advance([pool])
    except BaseException:
        pool.close()
        raise
    return signatures
