"""From assignments to groups, the same for every backend. Each episode goes on as soon as it has what it waits for."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gpu.environments.pool import EnvironmentPool
from gpu.environments.processes import Outcome, StateLost
from gpu.generators.agent_group import AgentGroup
from gpu.generators.pending_group import PendingGroup
from gpu.generators.protocol import Generator, Sample, SampleId
from grpo.algorithm.rollouts import Assignment, Group, GroupId, Sampling
from grpo.data.images.processor import PIXEL_BYTES_AT_ONCE
from grpo.data.tokenizer import Tokenizer
from grpo.errors import EnvironmentFailed
from grpo.turns.agents.state import AgentState
from grpo.turns.episode_state import EpisodeState
from grpo.turns.exchange import Close, Question, Reset
from grpo.turns.settings import AGENT_REQUEST_TOKENS
from grpo.turns.unfinished import Tokens, UnfinishedGroup


class Rollout:
    def __init__(
        self,
        generator: Generator,
        tokenizer: Tokenizer,
        sampling: Sampling,
        environments: EnvironmentPool,
        version: int = 0,
        *,
        awaits_all_calls: bool = False,
        longest_request: int = AGENT_REQUEST_TOKENS,
    ) -> None:
        """With `awaits_all_calls`, nothing is decoded while a tool is at work, so timing does not shape a batch."""
        self.stream, self._tokenizer = generator.stream(sampling, tokenizer.stop_ids), tokenizer
        self._sampling, self._environments, self._version = sampling, environments, version
        self._patience = math.inf if awaits_all_calls else self.stream.patience
        self._waiting: deque[tuple[Assignment, UnfinishedGroup | None]] = deque()
        self._pending: dict[int, PendingGroup[Any]] = {}
        self._finished: list[Group] = []
        self._numbers = itertools.count()
        self._pixel_bytes = self._episodes = 0
        self._losses: list[str] = []
        self._longest_request = longest_request
        self.warnings: set[str] = set()
        """Of all its finished groups."""

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._pending)

    @property
    def unfinished(self) -> int:
        """Completions, whether they have begun or not."""
        return self._episodes + len(self._waiting) * self._sampling.completions

    def add(self, assignments: Iterable[Assignment], begun: Mapping[GroupId, UnfinishedGroup] | None = None) -> None:
        self._waiting.extend((assignment, (begun or {}).get(assignment.id)) for assignment in assignments)

    def admit(self) -> None:
        while self._waiting and self._has_room():
            self._admit(next(self._numbers), *self._waiting.popleft())

    def advance(self) -> list[Group]:
        """Does some of the work, and returns the groups that this has finished."""
        stream = self.stream
        self.admit()
        for sample_id, answer in self._environments.answers(self._patience, at_least_one=not stream.is_busy):
            self._after_answer(sample_id, answer)
        for sample_id, sample in stream.advance().items() if stream.is_busy else ():
            self._after_sample(sample_id, sample)
        finished, self._finished = self._finished, []
        return finished

    def take_losses(self) -> list[str]:
        """Why episodes have lost their environment, since the last call."""
        losses, self._losses = self._losses, []
        return losses

    def snapshot(self) -> list[UnfinishedGroup]:
        """The groups that have a sampled token, as far as they have come."""
        drawn = {sample_id: self._tokens(sample) for sample_id, sample in self.stream.drawn().items()}
        groups = (
            group.as_unfinished({copy: drawn[at, copy] for copy in group.unfinished if (at, copy) in drawn})
            for at, group in self._pending.items()
        )
        return [group for group in groups if group.oldest_version is not None]

    def pause(self) -> list[UnfinishedGroup]:
        """Ends this rollout. The processes of the returned groups' episodes live on, for a later one to take up."""
        groups = self.snapshot()
        kept = {group.id for group in groups}
        self.stream.abort()
        for at, group in self._pending.items():
            for copy in group.unfinished:
                if group.assignment.id in kept:
                    self._environments.park((at, copy), (group.assignment.id, copy))
                else:
                    self._environments.end((at, copy))
        return groups

    def _has_room(self) -> bool:
        most = self._environments.turns.concurrency if self._environments.turns else math.inf
        fits = self._episodes + self._sampling.completions <= most and self._pixel_bytes < PIXEL_BYTES_AT_ONCE
        return fits or not self._pending

    def _new_group(self, assignment: Assignment) -> PendingGroup[Any]:
        pool, tokenizer, sampling = self._environments, self._tokenizer, self._sampling
        code = pool.code.of(assignment.problem.set)
        if code.is_agent and pool.turns:
            new_state = partial(AgentState, tokenizer, pool.turns, sampling, self._longest_request)
            return AgentGroup(assignment, tokenizer, new_state, sampling.completions)
        tokenizer = tokenizer.with_tools(pool.schemas.get(assignment.problem.set, {}))
        turns = pool.turns if code.definitions else None
        new_episode = partial(EpisodeState, tokenizer, turns, code.environment is not None, sampling.max_new_tokens)
        return PendingGroup(assignment, tokenizer, new_episode, sampling.completions)

    def _has_environment(self, at: int) -> bool:
        return self._environments.code.of(self._pending[at].problem.set).environment is not None

    def _admit(self, at: int, assignment: Assignment, begun: UnfinishedGroup | None) -> None:
        copies = range(self._sampling.completions)
        self._pending[at] = self._new_group(assignment)
        self._episodes += len(copies)
        if begun:
            self._resume(at, begun)
        elif self._has_environment(at):
            for copy in copies:
                self._ask((at, copy), Reset(assignment.problem.row))
        else:
            self._begin(at)

    def _begin(self, at: int) -> None:
        group = self._pending[at]
        self._prepare(group, group.common_opening())
        self.stream.add(group.first_request(), [(at, copy) for copy in range(len(group.episodes))])

    def _prepare(self, group: PendingGroup[Any], opening: str | None) -> None:
        group.prepare(opening, self._environments.turns)
        self._pixel_bytes += group.pixel_bytes

    def _resume(self, at: int, begun: UnfinishedGroup) -> None:
        group = self._pending[at]
        self._prepare(group, begun.opening)
        group.routing.restore(begun.prompt_experts, [log.experts for log in begun.episodes])
        for copy, log in enumerate(begun.episodes):
            history, question = group.replay(copy, log)
            if log.is_closed:
                self._leave((at, copy))
                continue
            is_restored = self._environments.resume((at, copy), (begun.id, copy), history, group.problem.set)
            can_go_on = is_restored or group.episodes[copy].ending
            if not can_go_on or (self._has_environment(at) and log.opening is None):
                self._start_over((at, copy))
            else:
                self._go_on((at, copy), question)

    def _start_over(self, sample_id: SampleId) -> None:
        group = self._pending[sample_id[0]]
        group.start_over(sample_id[1])
        self._ask(sample_id, Reset(group.assignment.problem.row))

    def _ask(self, sample_id: SampleId, question: Question) -> None:
        group = self._pending[sample_id[0]]
        self._environments.ask(sample_id, question, group.seed_of(sample_id[1], question), group.problem.set)

    def _go_on(self, sample_id: SampleId, question: Question | None = None) -> None:
        group = self._pending[sample_id[0]]
        if question:
            self._ask(sample_id, question)
        elif group.episodes[sample_id[1]].ending:
            self._close(sample_id)
        elif not group.episodes[sample_id[1]].reply_limit:
            self._go_on(sample_id, group.episodes[sample_id[1]].end_reply())
        else:
            self.stream.add(group.next_request(sample_id[1]), [sample_id])

    def _tokens(self, sample: Sample) -> Tokens:
        return Tokens(sample.ids, sample.logprobs, np.full(len(sample.ids), self._version, np.int32))

    def _after_sample(self, sample_id: SampleId, sample: Sample) -> None:
        group, copy = self._pending[sample_id[0]], sample_id[1]
        if sample.experts is not None and group.request:
            group.routing.add(copy, sample.experts, len(group.request.prompt_ids))
        group.episodes[copy].extend_reply(self._tokens(sample))
        self._go_on(
            sample_id,
            None if sample.is_paused or group.episodes[copy].is_mid_reply else group.episodes[copy].end_reply(),
        )

    def _after_answer(self, sample_id: SampleId, answer: Outcome) -> None:
        (at, copy), group = sample_id, self._pending[sample_id[0]]
        episode = group.episodes[copy]
        if isinstance(answer, EnvironmentFailed):
            action = f"\nAction: {episode.text[:500]!r}" if episode.turns else ""
            raise EnvironmentFailed(f"On {group.problem.origin}, {answer}{action}")
        if isinstance(answer, StateLost):
            self._start_over(sample_id)
        elif episode.ending:
            self._leave(sample_id)
        elif self._has_environment(at) and episode.log.opening is None:
            group.after_reset(copy, answer)
            if group.request:
                self._go_on(sample_id)
            elif all(one.log.opening for one in group.episodes):
                self._begin(at)
        else:
            episode.after_answer(answer)
            self._go_on(sample_id)

    def _close(self, sample_id: SampleId) -> None:
        group = self._pending[sample_id[0]]
        failure = group.episodes[sample_id[1]].failure
        if failure is not None:
            self._losses.append(f"On {group.problem.origin}, {failure}")
        if self._has_environment(sample_id[0]) and not failure:
            self._ask(sample_id, Close())
        else:
            self._leave(sample_id)

    def _leave(self, sample_id: SampleId) -> None:
        (at, copy), group = sample_id, self._pending[sample_id[0]]
        self._environments.end(sample_id)
        self._episodes -= 1
        group.unfinished.remove(copy)
        if not group.unfinished:
            self._pixel_bytes -= self._pending.pop(at).pixel_bytes
            self.warnings |= group.warnings
            self._finished.append(group.as_finished())
