"""From assignments to groups, the same for every backend. Each episode goes on as soon as it has what it waits for."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpu.generators.protocol import Generator, Request, Sample, Seat
from gpu.world.world import NO_WORLD, World
from grpo.errors import EnvironmentFailed
from grpo.images.processor import PIXEL_BYTES_AT_ONCE
from grpo.problems import Problem
from grpo.rollouts import Assignment, Group, Sampling
from grpo.seeding import turn_seed
from grpo.tokenizer import Tokenizer
from grpo.turns.exchange import Answer, Close, Reset
from grpo.turns.play import Play

_LOST_SHARE = 0.1


@dataclass
class _Table:
    """A group that is being generated."""

    assignment: Assignment
    plays: list[Play]
    problem: Problem
    """With the environment's first observation, once that is there."""
    playing: set[int]
    openings: dict[int, Answer] = field(default_factory=dict)
    request: Request | None = None


def roll_out(
    generator: Generator,
    tokenizer: Tokenizer,
    assignments: Sequence[Assignment],
    sampling: Sampling,
    world: World = NO_WORLD,
) -> list[Group]:
    return _Rollout(generator, tokenizer, sampling, world).run(assignments)


class _Rollout:
    def __init__(self, generator: Generator, tokenizer: Tokenizer, sampling: Sampling, world: World) -> None:
        self._stream, self._tokenizer = generator.stream(sampling, tokenizer.stop_ids), tokenizer
        self._sampling, self._world = sampling, world
        self._tables: dict[int, _Table] = {}
        self._groups: dict[int, Group] = {}
        self._pixel_bytes = self._playing = self._lost = 0

    def run(self, assignments: Sequence[Assignment]) -> list[Group]:
        waiting, stream, copies = deque(enumerate(assignments)), self._stream, self._sampling.completions
        self._may_lose = max(math.ceil(_LOST_SHARE * len(assignments) * copies), copies)
        while waiting or self._tables:
            while waiting and self._has_room():
                self._seat(*waiting.popleft())
            for seat, answer in self._world.answers(stream.patience, at_least_one=not stream.is_busy):
                self._after_answer(seat, answer)
            for seat, sample in stream.advance().items() if stream.is_busy else ():
                self._after_reply(seat, sample)
        return [self._groups[at] for at in range(len(assignments))]

    def _has_room(self) -> bool:
        seats = self._world.turns.concurrency if self._world.turns else math.inf
        fits = self._playing + self._sampling.completions <= seats and self._pixel_bytes < PIXEL_BYTES_AT_ONCE
        return fits or not self._tables

    def _seat(self, at: int, assignment: Assignment) -> None:
        world, copies, problem = self._world, range(self._sampling.completions), assignment.problem
        plays = [
            Play(self._tokenizer, world.turns, world.has_environment, self._sampling.max_new_tokens) for _ in copies
        ]
        self._tables[at] = _Table(assignment, plays, problem, set(copies))
        self._playing += len(copies)
        for copy in copies if world.has_environment else ():
            world.ask((at, copy), Reset(problem.row), assignment.seed)
        if not world.has_environment:
            self._begin(at)

    def _begin(self, at: int) -> None:
        table = self._tables[at]
        openings = {text for answer in table.openings.values() for text in answer.observations}
        if len(openings) > 1:
            one, other, *_ = sorted(openings)
            raise EnvironmentFailed(
                f"On {table.problem.origin}, the environment's `reset` gave {one!r:.100} and {other!r:.100}. "
                "A group's episodes must start alike, so draw from `random` or from the `seed` that it is offered."
            )
        for opening in openings:
            assert self._world.turns
            shown = self._tokenizer.as_observation(opening, self._world.turns.max_observation_tokens)
            table.problem = table.problem.followed_by(shown)
        ids, pixels = self._tokenizer.prompt(table.problem)
        last = table.problem.messages[-1]
        is_open = self._tokenizer.leaves_reasoning_open(ids, last["content"] * (last["role"] == "assistant"))
        for play in table.plays:
            play.begins_in_reasoning = is_open
        table.request = Request(ids, table.assignment.seed, pixels, table.plays[0].reply_limit)
        self._pixel_bytes += pixels.nbytes if pixels else 0
        self._stream.add(table.request, [(at, copy) for copy in range(len(table.plays))])

    def _after_reply(self, seat: Seat, sample: Sample) -> None:
        table, play = self._tables[seat[0]], self._tables[seat[0]].plays[seat[1]]
        if question := play.after_reply(sample.ids, sample.logprobs):
            self._world.ask(seat, question, turn_seed(table.assignment.seed, seat[1], play.turns))
        else:
            self._close(seat)

    def _after_answer(self, seat: Seat, answer: Answer | EnvironmentFailed) -> None:
        (at, copy), table = seat, self._tables[seat[0]]
        play = table.plays[copy]
        if isinstance(answer, EnvironmentFailed):
            action = f"\nAction: {play.text[:500]!r}" if play.turns else ""
            raise EnvironmentFailed(f"On {table.problem.origin}, {answer}{action}")
        if play.ending:
            self._leave(seat)
        elif table.request is None:
            table.openings[copy], play.loss = answer, answer.loss
            if len(table.openings) == len(table.plays):
                self._begin(at)
        else:
            play.after_answer(answer)
            if play.ending:
                self._close(seat)
                return
            ids, seed = (
                np.concatenate([table.request.prompt_ids, play.ids]),
                turn_seed(table.request.seed, copy, play.turns),
            )
            self._stream.add(replace(table.request, prompt_ids=ids, seed=seed, limit=play.reply_limit), [seat])

    def _close(self, seat: Seat) -> None:
        table = self._tables[seat[0]]
        loss = table.plays[seat[1]].loss
        self._lost += loss is not None
        if self._lost > self._may_lose:
            raise EnvironmentFailed(
                f"{self._lost} episodes have lost their environment, which is over a tenth. On "
                f"{table.problem.origin}, {loss}. `turns.timeout` sets the time that a call has."
            )
        if self._world.has_environment and not loss:
            self._world.ask(seat, Close(), 0)
        else:
            self._leave(seat)

    def _leave(self, seat: Seat) -> None:
        (at, copy), table = seat, self._tables[seat[0]]
        self._world.end(seat)
        self._playing -= 1
        table.playing.remove(copy)
        if table.playing:
            return
        assignment, problem, request = table.assignment, table.problem, self._tables.pop(at).request
        assert request
        self._pixel_bytes -= request.pixels.nbytes if request.pixels else 0
        self._groups[at] = Group(
            assignment.id,
            assignment.problem_index,
            problem.text,
            request.prompt_ids,
            tuple(play.completion() for play in table.plays),
            None if problem.answer is None else str(problem.answer),
            images=problem.images,
        )
