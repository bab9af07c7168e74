"""A group while an engine generates it: its prompt, its episodes, and the requests that they make."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Generic, TypeVar

import numpy as np

from gpu.environments.processes import AnsweredQuestion
from gpu.generators.protocol import Request
from gpu.generators.routing_record import RoutingRecord
from grpo.algorithm.rollouts import Assignment, Group
from grpo.algorithm.seeding import continuation_seed, turn_seed
from grpo.data.tokenizer import Tokenizer
from grpo.errors import EnvironmentFailed
from grpo.turns.episode_state import EpisodeState
from grpo.turns.exchange import Answer, Close, Question, Reset
from grpo.turns.settings import Turns
from grpo.turns.unfinished import EpisodeLog, Tokens, UnfinishedGroup

State = TypeVar("State", bound=EpisodeState)


class PendingGroup(Generic[State]):
    def __init__(
        self, assignment: Assignment, tokenizer: Tokenizer, new_episode: Callable[[], State], copies: int
    ) -> None:
        self.assignment, self._tokenizer, self._new_episode = assignment, tokenizer, new_episode
        self.episodes, self.unfinished = [new_episode() for _ in range(copies)], set(range(copies))
        self.problem = assignment.problem
        """With the environment's first observation, once that is there."""
        self.request: Request | None = None
        self.routing = RoutingRecord()
        self._opening: str | None = None

    @property
    def pixel_bytes(self) -> int:
        return self.request.pixels.nbytes if self.request and self.request.pixels else 0

    @property
    def warnings(self) -> set[str]:
        return set()

    def common_opening(self) -> str | None:
        openings = {text for one in self.episodes if one.log.opening for text in one.log.opening.observations}
        if len(openings) > 1:
            one, other, *_ = sorted(openings)
            raise EnvironmentFailed(
                f"On {self.problem.origin}, the environment's `reset` gave {one!r:.100} and {other!r:.100}. "
                "A group's episodes must start alike, so draw from `random` or from the `seed` that it is offered."
            )
        return next(iter(openings), None)

    def prepare(self, opening: str | None, turns: Turns | None) -> None:
        """Makes the prompt."""
        if opening is not None:
            assert turns
            self.problem = self.problem.followed_by(
                self._tokenizer.as_observation(opening, turns.max_observation_tokens)
            )
        ids, pixels = self._tokenizer.prompt(self.problem)
        last = self.problem.messages[-1]
        self._is_open = self._tokenizer.leaves_reasoning_open(ids, last["content"] * (last["role"] == "assistant"))
        for episode in self.episodes:
            episode.begins_in_reasoning = self._is_open
        self._opening = opening
        self.request = Request(ids, self.assignment.seed, pixels, self.episodes[0].reply_limit, shared=len(ids))

    def first_request(self) -> Request:
        assert self.request
        return replace(self.request, copies=len(self.episodes))

    def next_request(self, copy: int) -> Request:
        """For an episode's next reply, or for the rest of one."""
        assert self.request
        episode = self.episodes[copy]
        ids = np.concatenate([self.request.prompt_ids, episode.ids])
        return replace(self.request, prompt_ids=ids, seed=self.sampling_seed(copy), limit=episode.reply_limit)

    def sampling_seed(self, copy: int) -> int:
        episode, seed = self.episodes[copy], self.assignment.seed
        seed = turn_seed(seed, copy, episode.turns) if episode.turns else seed + copy
        sampled = len(episode.log.begun.ids)
        return continuation_seed(seed, sampled) if sampled else seed

    def seed_of(self, copy: int, question: Question) -> int:
        if isinstance(question, Reset | Close):
            return self.assignment.seed if isinstance(question, Reset) else 0
        return turn_seed(self.assignment.seed, copy, self.episodes[copy].turns)

    def after_reset(self, copy: int, answer: Answer) -> None:
        if self.request and not answer.failure and answer.observations != [self._opening]:
            answer = Answer([], failure="it had to start again, and the environment's `reset` gave another observation")
        self.episodes[copy].after_reset(answer)

    def start_over(self, copy: int) -> None:
        self.episodes[copy] = self._new_episode()
        self.episodes[copy].begins_in_reasoning = self._is_open
        self.routing.forget(copy)

    def replay(self, copy: int, log: EpisodeLog) -> tuple[list[AnsweredQuestion], Question | None]:
        """Brings an episode to where the log ends. Returns what it has been answered, and what it still asks."""
        episode, history, question = self.episodes[copy], [], None
        if log.opening:
            episode.after_reset(log.opening)
            history.append(AnsweredQuestion(Reset(self.assignment.problem.row), self.assignment.seed, log.opening))
        for reply, answer in zip_longest(log.replies, log.answers):
            episode.extend_reply(reply)
            if (question := episode.end_reply()) and answer:
                history.append(AnsweredQuestion(question, self.seed_of(copy, question), answer))
                episode.after_answer(answer)
                question = None
        episode.extend_reply(log.begun)
        return history, question

    def as_unfinished(self, drawn: Mapping[int, Tokens]) -> UnfinishedGroup:
        """`drawn` has the tokens that the generator has not handed over yet."""
        logs = [
            replace(
                episode.log,
                begun=episode.log.begun.followed_by(drawn.get(copy, Tokens())),
                is_closed=copy not in self.unfinished,
                experts=self.routing.of_completion(copy),
            )
            for copy, episode in enumerate(self.episodes)
        ]
        return UnfinishedGroup(self.assignment.id, self._opening, logs, self.routing.of_prompt)

    def as_finished(self) -> Group:
        assert self.request
        problem, routing = self.problem, self.routing
        return Group(
            self.assignment.id,
            self.assignment.problem_index,
            problem.text,
            self.request.prompt_ids,
            tuple(replace(one.completion(), experts=routing.of_completion(n)) for n, one in enumerate(self.episodes)),
            None if problem.answer is None else str(problem.answer),
            images=problem.images,
            prompt_experts=routing.of_prompt,
            set=problem.set.name,
        )
