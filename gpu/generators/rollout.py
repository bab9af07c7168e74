"""From assignments to groups, the same for every backend. Each episode goes on as soon as it has what it waits for."""

import itertools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from gpu.environments.pool import EnvironmentPool
from gpu.generators.protocol import Generator, Request, Sample, SampleId
from gpu.generators.routing_record import RoutingRecord
from grpo.algorithm.rollouts import Assignment, Group, Sampling
from grpo.algorithm.seeding import turn_seed
from grpo.data.images.processor import PIXEL_BYTES_AT_ONCE
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import EnvironmentFailed
from grpo.turns.episode_state import EpisodeState
from grpo.turns.exchange import Answer, Close, Reset


@dataclass
class _PendingGroup:
    """A group that is being generated."""

    assignment: Assignment
    episodes: list[EpisodeState]
    problem: Problem
    """With the environment's first observation, once that is there."""
    unfinished: set[int]
    openings: dict[int, Answer] = field(default_factory=dict)
    request: Request | None = None
    routing: RoutingRecord = field(default_factory=RoutingRecord)


class Rollout:
    def __init__(
        self,
        generator: Generator,
        tokenizer: Tokenizer,
        sampling: Sampling,
        environments: EnvironmentPool,
        *,
        awaits_all_calls: bool = False,
    ) -> None:
        """With `awaits_all_calls`, nothing is decoded while a tool is at work, so timing does not shape a batch."""
        self._stream, self._tokenizer = generator.stream(sampling, tokenizer.stop_ids), tokenizer
        self._sampling, self._environments = sampling, environments
        self._patience = math.inf if awaits_all_calls else self._stream.patience
        self._waiting: deque[Assignment] = deque()
        self._pending: dict[int, _PendingGroup] = {}
        self._finished: list[Group] = []
        self._numbers = itertools.count()
        self._pixel_bytes = self._episodes = 0
        self._losses: list[str] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._pending)

    @property
    def unfinished(self) -> int:
        """Completions, whether they have begun or not."""
        return self._episodes + len(self._waiting) * self._sampling.completions

    def add(self, assignments: Iterable[Assignment]) -> None:
        self._waiting.extend(assignments)

    def advance(self) -> list[Group]:
        """Does some of the work, and returns the groups that this has finished."""
        stream = self._stream
        while self._waiting and self._has_room():
            self._admit(next(self._numbers), self._waiting.popleft())
        for sample_id, answer in self._environments.answers(self._patience, at_least_one=not stream.is_busy):
            self._after_answer(sample_id, answer)
        for sample_id, sample in stream.advance().items() if stream.is_busy else ():
            self._after_reply(sample_id, sample)
        finished, self._finished = self._finished, []
        return finished

    def take_losses(self) -> list[str]:
        """Why episodes have lost their environment, since the last call."""
        losses, self._losses = self._losses, []
        return losses

    def _has_room(self) -> bool:
        most = self._environments.turns.concurrency if self._environments.turns else math.inf
        fits = self._episodes + self._sampling.completions <= most and self._pixel_bytes < PIXEL_BYTES_AT_ONCE
        return fits or not self._pending

    def _admit(self, at: int, assignment: Assignment) -> None:
        environments, copies, problem = self._environments, range(self._sampling.completions), assignment.problem
        episodes = [
            EpisodeState(
                self._tokenizer, environments.turns, environments.has_environment, self._sampling.max_new_tokens
            )
            for _ in copies
        ]
        self._pending[at] = _PendingGroup(assignment, episodes, problem, set(copies))
        self._episodes += len(copies)
        for copy in copies if environments.has_environment else ():
            environments.ask((at, copy), Reset(problem.row), assignment.seed)
        if not environments.has_environment:
            self._begin(at)

    def _begin(self, at: int) -> None:
        group = self._pending[at]
        openings = {text for answer in group.openings.values() for text in answer.observations}
        if len(openings) > 1:
            one, other, *_ = sorted(openings)
            raise EnvironmentFailed(
                f"On {group.problem.origin}, the environment's `reset` gave {one!r:.100} and {other!r:.100}. "
                "A group's episodes must start alike, so draw from `random` or from the `seed` that it is offered."
            )
        for opening in openings:
            assert self._environments.turns
            shown = self._tokenizer.as_observation(opening, self._environments.turns.max_observation_tokens)
            group.problem = group.problem.followed_by(shown)
        ids, pixels = self._tokenizer.prompt(group.problem)
        last = group.problem.messages[-1]
        is_open = self._tokenizer.leaves_reasoning_open(ids, last["content"] * (last["role"] == "assistant"))
        for episode in group.episodes:
            episode.begins_in_reasoning = is_open
        group.request = Request(ids, group.assignment.seed, pixels, group.episodes[0].reply_limit)
        self._pixel_bytes += pixels.nbytes if pixels else 0
        self._stream.add(group.request, [(at, copy) for copy in range(len(group.episodes))])

    def _after_reply(self, sample_id: SampleId, sample: Sample) -> None:
        group, episode = self._pending[sample_id[0]], self._pending[sample_id[0]].episodes[sample_id[1]]
        if sample.experts is not None and group.request:
            group.routing.add(sample_id[1], sample.experts, len(group.request.prompt_ids))
        if question := episode.after_reply(sample.ids, sample.logprobs):
            self._environments.ask(sample_id, question, turn_seed(group.assignment.seed, sample_id[1], episode.turns))
        else:
            self._close(sample_id)

    def _after_answer(self, sample_id: SampleId, answer: Answer | EnvironmentFailed) -> None:
        (at, copy), group = sample_id, self._pending[sample_id[0]]
        episode = group.episodes[copy]
        if isinstance(answer, EnvironmentFailed):
            action = f"\nAction: {episode.text[:500]!r}" if episode.turns else ""
            raise EnvironmentFailed(f"On {group.problem.origin}, {answer}{action}")
        if episode.ending:
            self._leave(sample_id)
        elif group.request is None:
            group.openings[copy], episode.failure = answer, answer.failure
            if len(group.openings) == len(group.episodes):
                self._begin(at)
        else:
            episode.after_answer(answer)
            if episode.ending:
                self._close(sample_id)
                return
            ids, seed = (
                np.concatenate([group.request.prompt_ids, episode.ids]),
                turn_seed(group.request.seed, copy, episode.turns),
            )
            self._stream.add(replace(group.request, prompt_ids=ids, seed=seed, limit=episode.reply_limit), [sample_id])

    def _close(self, sample_id: SampleId) -> None:
        group = self._pending[sample_id[0]]
        failure = group.episodes[sample_id[1]].failure
        if failure is not None:
            self._losses.append(f"On {group.problem.origin}, {failure}")
        if self._environments.has_environment and not failure:
            self._environments.ask(sample_id, Close(), 0)
        else:
            self._leave(sample_id)

    def _leave(self, sample_id: SampleId) -> None:
        (at, copy), group = sample_id, self._pending[sample_id[0]]
        self._environments.end(sample_id)
        self._episodes -= 1
        group.unfinished.remove(copy)
        if group.unfinished:
            return
        assignment, problem, request = group.assignment, group.problem, self._pending.pop(at).request
        assert request
        self._pixel_bytes -= request.pixels.nbytes if request.pixels else 0
        finished = Group(
            assignment.id,
            assignment.problem_index,
            problem.text,
            request.prompt_ids,
            tuple(
                replace(one.completion(), experts=group.routing.of_completion(n))
                for n, one in enumerate(group.episodes)
            ),
            None if problem.answer is None else str(problem.answer),
            images=problem.images,
            prompt_experts=group.routing.of_prompt,
        )
        self._finished.append(finished)
