"""Scores a batch with every reward at once, and decides what a failed call means."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from checkpoints.score_log import ScoreLog
from gpu.scorers.pool import Call, Runner, RunnerPool, advance
from grpo.algorithm.rollouts import Score
from grpo.data.problems import Problem
from grpo.errors import BadInput, RewardFailed
from grpo.rewards.arguments import Caller, Reply, ScoringContext
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.code import RewardCode
from grpo.rewards.functions import Signature
from grpo.rewards.results import Failure, RewardResult

_ASYNC_CONCURRENCY = 32
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.5, 60.0
_LOST_SHARE = 0.1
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
    problem: Problem
    replies: list[Reply]
    key: str
    tries: int = 0
    due: float = 0.0
    results: list[RewardResult] | None = None
    failure: Failure | None = None


@dataclass
class _Batch:
    size: int
    log: ScoreLog
    jobs: dict[Call, _Job] = field(default_factory=dict)
    """Those without a final outcome."""
    resting: list[Call] = field(default_factory=list)
    failed: dict[Caller, list[_Job]] = field(default_factory=dict)


class Scorer:
    def __init__(self, code: RewardCode, processes: int) -> None:
        self._fingerprints = code.fingerprints
        shared = RunnerPool(code.definitions, processes)
        signatures = _read_signatures(code, shared)
        try:
            self.callers = [Caller(reward, signatures[reward.label]) for reward in code.rewards]
        except BadInput:
            shared.close()
            raise
        self._pools: dict[str, RunnerPool] = {}
        for caller, definition in zip(self.callers, code.definitions, strict=True):
            concurrency = caller.reward.concurrency
            if caller.signature.is_async:
                self._pools[definition.label] = RunnerPool([definition], 1, concurrency or _ASYNC_CONCURRENCY)
            else:
                self._pools[definition.label] = RunnerPool([definition], concurrency) if concurrency else shared
        if shared not in self._pools.values():
            shared.close()

    def score(self, groups: Sequence[ToScore], context: ScoringContext, log_file: Path | None = None) -> Scored:
        """What `log_file` holds is not computed again, and each new result is added to it at once."""
        jobs = [job for group in groups for job in self._jobs(group)]
        with ScoreLog(log_file) as log:
            batch = _Batch(sum(len(group.replies) for group in groups), log)
            for job in jobs:
                job.results = log.get(job.key)
                if job.results is None:
                    reward, count = job.caller.reward, len(job.replies) if job.caller.signature.takes_groups else None
                    call = Call(
                        reward.label, job.caller.arguments(job.problem, job.replies, context), count, reward.timeout
                    )
                    batch.jobs[call] = job
                    self._pools[call.label].waiting.append(call)
            try:
                self._work_off(batch)
            except BaseException:
                self.close()
                raise
        results: dict[Reply, list[RewardResult | None]] = {reply: [] for group in groups for reply in group.replies}
        for job in jobs:
            for at, reply in enumerate(job.replies):
                results[reply].append(job.results[at] if job.results else None)
        warnings = [
            f"{_count(failed)} of {batch.size} completions go without a reward. {_describe(failed[0], brief=True)}"
            for failed in batch.failed.values()
        ]
        for at, caller in enumerate(self.callers):
            count = sum("gave_up" in result.details for own in results.values() if (result := own[at]))
            if count and caller.reward.name in BUILT_IN:
                what = "answers were too large or too broken to compare, and have scored 0"
                warnings.append(f"For the reward `{caller.reward.label}`, {count} of {batch.size} {what}.")
        if losses := [reply.episode.failure for reply in results if reply.episode and reply.episode.failure]:
            warnings.append(f"{len(losses)} of {batch.size} episodes go without a reward, as {losses[0]}.")
        return Scored([[self._total(reply, results[reply]) for reply in group.replies] for group in groups], warnings)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()

    def _jobs(self, group: ToScore) -> list[_Job]:
        asked = repr((group.name, group.problem.messages, group.problem.answer, group.problem.answer_is_named))
        asked += repr([reply.episode for reply in group.replies])
        content = hashlib.sha256(asked.encode() + b"\0".join(r.ids.tobytes() for r in group.replies)).hexdigest()
        return [
            _Job(caller, group.problem, replies, f"{caller.reward.label} {fingerprint} {content[:24]} {at}")
            for caller, fingerprint in zip(self.callers, self._fingerprints, strict=True)
            for at, replies in enumerate(
                [group.replies] if caller.signature.takes_groups else [[reply] for reply in group.replies]
            )
        ]

    def _work_off(self, batch: _Batch) -> None:
        pools = list(dict.fromkeys(self._pools.values()))
        stop: RewardFailed | None = None
        deadline = math.inf
        while batch.jobs and time.monotonic() < deadline:
            for call, outcome in advance(pools):
                job = batch.jobs[call]
                if isinstance(outcome, Failure):
                    stop = stop or _after_failure(batch, call, outcome)
                else:
                    job.results = outcome
                    batch.log.add(job.key, outcome)
                    del batch.jobs[call]
            if stop:
                deadline = min(deadline, time.monotonic() + _LAST_CALLS_SECONDS)
                for pool in pools:
                    pool.waiting.clear()
                if not any(runner.running for pool in pools for runner in pool.runners):
                    break
                continue
            for call in [call for call in batch.resting if batch.jobs[call].due <= time.monotonic()]:
                batch.resting.remove(call)
                self._pools[call.label].waiting.appendleft(call)
        if stop:
            raise stop

    def _total(self, reply: Reply, results: list[RewardResult | None]) -> Score:
        if reply.episode and reply.episode.failure:  # How it would have ended is not known.
            return Score(None, dict.fromkeys(caller.reward.label for caller in self.callers))
        parts: dict[str, float | None] = {}
        weighted = []
        for caller, result in zip(self.callers, results, strict=True):
            label = caller.reward.label
            parts[label] = result.score if result else None
            parts |= {f"{label}/{name}": value for name, value in (result.details if result else {}).items()}
            if result and result.score is not None:
                weighted.append(caller.reward.weight * result.score)
        if not math.isfinite(sum(weighted)):
            raise RewardFailed(f"The weighted sum of the scores {parts} is not a finite number.")
        # Without a score that was due, the sum of the others would count the failure against the completion.
        return Score(sum(weighted) if weighted and None not in results else None, parts)


def _read_signatures(code: RewardCode, pool: RunnerPool) -> dict[str, Signature]:
    pool.runners.append(runner := Runner(code.definitions))
    try:
        while (signatures := runner.signatures) is None:
            advance([pool])
    except BaseException:
        pool.close()
        raise
    return signatures


def _after_failure(batch: _Batch, call: Call, failure: Failure) -> RewardFailed | None:
    """Has the call tried again, or lets it go, or returns why the run must stop."""
    job = batch.jobs[call]
    reward, job.failure = job.caller.reward, failure
    is_lost = failure.kind in ("timeout", "crash")
    if failure.kind == "wrong type":
        return RewardFailed(_describe(job))
    # A process may have been killed or frozen from outside, and that must not change the run's result.
    if job.tries < max(reward.retries, is_lost):
        backoff = min(_FIRST_BACKOFF_SECONDS * 2**job.tries, _LONGEST_BACKOFF_SECONDS) if reward.retries else 0
        job.tries, job.due = job.tries + 1, time.monotonic() + backoff
        batch.resting.append(call)
        return None
    del batch.jobs[call]
    failed = batch.failed.setdefault(job.caller, [])
    failed.append(job)
    if reward.max_missing is not None:
        allowed = math.floor(round(reward.max_missing * batch.size, 6))
    else:
        allowed = max(math.ceil(_LOST_SHARE * batch.size), len(job.replies)) if is_lost else 0
    if _count(failed) <= allowed:
        return None
    if not allowed:
        return RewardFailed(_describe(job))
    too_many = (
        f"Calls for {_count(failed)} of {batch.size} completions have failed, and `max_missing` allows {allowed}."
    )
    return RewardFailed(f"{too_many} {_describe(job)}")


def _count(jobs: list[_Job]) -> int:
    return sum(len(job.replies) for job in jobs)


def _describe(job: _Job, *, brief: bool = False) -> str:
    assert job.failure
    caller = job.caller
    text = f"On {job.problem.origin}, the reward `{caller.reward.label}` {job.failure.what_happened}"
    if brief:
        return text.partition("\n")[0][:500]
    if caller.signature.style == "trl" and job.failure.trace:
        text += f"\nIt got `completions` as {caller.form(job.problem)}. The reward's setting of that name changes that."
    return f"{text}\nCompletion: {job.replies[0].text[:500]!r}\n{job.failure.trace}".rstrip()
