"""One completion while it grows, reply by reply. Its ids are only ever appended to."""

import numpy as np

from grpo.algorithm.rollouts import Completion, Ending, Episode
from grpo.data.problems import Messages
from grpo.data.tokenizer import Tokenizer
from grpo.turns.chat import assistant_message, tool_message
from grpo.turns.exchange import Answer, Question, Step, ToolCall, UseTools
from grpo.turns.settings import Turns
from grpo.turns.unfinished import EpisodeLog, Tokens

MAX_CALLS_A_TURN = 16


class EpisodeState:
    def __init__(self, tokenizer: Tokenizer, turns: Turns | None, has_environment: bool, most_tokens: int) -> None:
        """Without `turns` it is a plain completion, which ends with its first reply."""
        self._tokenizer, self._settings, self._has_environment = tokenizer, turns, has_environment
        self._room, self._reward, self.text, self._is_cut = most_tokens, 0.0, "", False
        self._pieces: list[tuple[Tokens, bool]] = []
        self.log = EpisodeLog()
        self._messages: Messages = []
        self._calls: list[ToolCall] = []
        self.turns = self._calls_made = self._errors = 0
        self.begins_in_reasoning = False
        """Whether the current reply, or else the last one, starts inside a reasoning block."""
        self.ending: Ending | None = None
        self.failure: str | None = None
        """How the environment failed, if it did."""

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([*(tokens.ids for tokens, _ in self._pieces), self.log.begun.ids])

    @property
    def reply_limit(self) -> int:
        """The most tokens that the reply under way may still get."""
        most = min(self._room, (self._settings and self._settings.max_reply_tokens) or self._room)
        return most - len(self.log.begun.ids)

    @property
    def is_mid_reply(self) -> bool:
        """Whether the reply goes on although the generator has ended its request."""
        return False

    def after_reset(self, answer: Answer) -> None:
        self.log.opening, self.failure = answer, answer.failure

    def extend_reply(self, tokens: Tokens) -> None:
        self.log.begun = self.log.begun.followed_by(tokens)

    def end_reply(self) -> Question | None:
        """Returns the request for the tools or the environment, or None if the episode is over."""
        reply, self.log.begun = self.log.begun, Tokens()
        self.log.replies.append(reply)
        self._append(reply, is_own=True)
        ids = reply.ids
        self.turns += 1
        self.text, self._is_cut = self._tokenizer.decode(ids), int(ids[-1]) not in self._tokenizer.stop_ids
        self._calls = self._tokenizer.calls_in(ids, self.begins_in_reasoning)
        if len(self._calls) > MAX_CALLS_A_TURN:
            self._calls = [ToolCall("", {}, f"one reply may make {MAX_CALLS_A_TURN} calls at most")]
        self._messages.append(assistant_message(self.text, self._calls))
        if self.failure:
            self.ending = "lost"
        elif self._calls:
            self.ending = self._limit_reached()
        elif not self._has_environment:
            self.ending = "tokens" if self._is_cut else "answered"
        if self.ending:
            return None
        return UseTools(self._calls) if self._calls else Step(self.text)

    def after_answer(self, answer: Answer) -> None:
        assert self._settings
        self.log.answers.append(answer)
        self._reward, self._errors = self._reward + (answer.reward or 0), self._errors + answer.errors
        self._calls_made += len(self._calls)
        if answer.failure:
            self.ending, self.failure = "lost", answer.failure
            return
        texts = [
            self._tokenizer.as_observation(text, self._settings.max_observation_tokens) for text in answer.observations
        ]
        results = [tool_message(call.name, text) for call, text in zip(self._calls, texts, strict=False)]
        observations = results or [{"role": "user", "content": texts[0]}]
        self.ending = "done" if answer.is_done else self._limit_reached()
        if self.ending:
            return
        ids = self._tokenizer.encode_observations(observations, after_stop=not self._is_cut)
        if len(ids) >= self._room:
            self.ending = "tokens"
            return
        self._messages += observations
        self.begins_in_reasoning = self._tokenizer.leaves_reasoning_open(ids)
        versions = np.full(len(ids), self.log.replies[-1].versions[-1])
        self._append(Tokens(ids, np.zeros(len(ids), np.float32), versions), is_own=False)

    def completion(self) -> Completion:
        assert self.ending
        ids, logprobs, versions = map(np.concatenate, zip(*(tokens for tokens, _ in self._pieces), strict=True))
        mask = np.concatenate([np.full(len(tokens.ids), is_own) for tokens, is_own in self._pieces])
        reward = self._reward if self._has_environment else None
        episode = Episode(self._messages, self.ending, reward, self._calls_made, self._errors, self.failure)
        return Completion(
            ids,
            logprobs,
            mask,
            self.text,
            self.ending == "tokens",
            episode=episode if self._settings else None,
            begins_in_reasoning=self.begins_in_reasoning,
            versions=versions,
        )

    def _limit_reached(self) -> Ending | None:
        assert self._settings
        return "turns" if self.turns >= self._settings.max else None if self._room else "tokens"

    def _append(self, tokens: Tokens, *, is_own: bool) -> None:
        self._pieces.append((tokens, is_own))
        self._room -= len(tokens.ids)
