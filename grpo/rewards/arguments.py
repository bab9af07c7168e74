"""Gives a reward function what its parameters ask for, by our convention, TRL's or verl's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from grpo.algorithm.rollouts import Completion, Episode
from grpo.data.problems import Messages, Problem
from grpo.errors import BadInput, some_of
from grpo.rewards.built_in import BUILT_IN, NEED_ANSWER
from grpo.rewards.functions import Signature
from grpo.rewards.reasoning import split_reply
from grpo.rewards.results import Failure
from grpo.rewards.row_tests import tests_in
from grpo.rewards.settings import Reward

_NEVER_COLUMNS = {"messages", "completion_ids", "truncated", "max_new_tokens", "transcript", "environment_reward"}
_VERL_PLURALS = {
    "solution_strs": "solution_str",
    "ground_truths": "ground_truth",
    "data_sources": "data_source",
    "extra_infos": "extra_info",
}


@dataclass(frozen=True, eq=False)
class Reply:
    text: str
    ids: np.ndarray
    truncated: bool
    episode: Episode | None = None
    begins_in_reasoning: bool = False

    @classmethod
    def of(cls, completion: Completion) -> "Reply":
        # An agent's completion may begin with the part of its first request that differs from the prompt.
        ids = completion.ids[completion.loss_mask.argmax() :]
        return cls(completion.text, ids, completion.truncated, completion.episode, completion.begins_in_reasoning)

    @property
    def transcript(self) -> Messages:
        return self.episode.messages if self.episode else [{"role": "assistant", "content": self.text}]


@dataclass(frozen=True)
class ScoringContext:
    step: int
    steps: int
    max_new_tokens: int
    epoch: float = 0.0
    keeps_answers: bool = False
    """For a majority vote."""


class Caller:
    def __init__(self, reward: Reward, signature: Signature) -> None:
        if reward.completions != "auto" and signature.style != "trl":
            if signature.names & {"completion", "solution_str", "solution_strs"}:
                raise BadInput(f"The reward `{reward.label}` has no parameter `completions` for that setting to shape.")
            signature = replace(signature, style="trl")  # It takes only **kwargs, which tell nothing.
        if signature.longest_seconds > reward.timeout:  # A slow program would then go without its score of 0.
            raise BadInput(
                f"With those `args`, the reward `{reward.label}` needs a `timeout` of {signature.longest_seconds:g}."
            )
        self.reward, self.signature = reward, signature

    def arguments(self, problem: Problem, replies: Sequence[Reply], context: ScoringContext) -> dict[str, Any]:
        """`replies` is a whole group if the function takes one, and else a single reply."""
        usual, on_request = self._offered(problem, replies, context)
        wanted = self.signature.names | (usual.keys() if self.signature.takes_all else set())
        offered = (
            on_request
            | usual
            | {name: on_request[name] for name in self.signature.names & _NEVER_COLUMNS if name in on_request}
        )
        if self.reward.name in BUILT_IN:  # For the user's own function, a column of that name comes first.
            offered |= {"final": on_request["final"], "prompt": problem.columns.get("prompt", problem.prompt)}
        return {name: value for name, value in offered.items() if name in wanted - self.reward.args.keys()}

    def check(self, problem: Problem) -> None:
        """Raises up front for a row on which the reward would fail mid-run."""
        usual, on_request = self._offered(problem, [_NO_REPLY], ScoringContext(0, 1, 1))
        start = f"{problem.origin}: the reward `{self.reward.label}` needs"
        if missing := self.signature.required - usual.keys() - on_request.keys():
            raise BadInput(
                f"{start} `{some_of(missing)}`, but the row has only {some_of(problem.columns, 10)}."
                + (" `data.answer_column` can name the answer." if problem.answer is None else "")
            )
        if self.reward.name in NEED_ANSWER and not (isinstance(problem.answer, str) and problem.answer.strip()):
            raise BadInput(f"{start} `answer` as text or a number, not {problem.answer!r}.")
        try:
            if self.reward.name in ("number", "choice"):
                NEED_ANSWER[self.reward.name]("", problem.answer, **self.reward.args)
            elif self.reward.name == "code":
                tests_in(problem.row, self.reward.args.get("column"))
        except ValueError as error:
            raise BadInput(f"{problem.origin}: for the reward `{self.reward.name}`, {error}.") from None

    def describe(self, failure: Failure, problem: Problem, replies: Sequence[Reply]) -> str:
        text = f"On {problem.origin}, the reward `{self.reward.label}` {failure.what_happened}"
        if self.signature.style == "trl" and failure.trace:
            text += f"\nIt got `completions` as {self.form(problem)}. The reward's setting of that name changes that."
        return f"{text}\nCompletion: {replies[0].text[:500]!r}\n{failure.trace}".rstrip()

    def form(self, problem: Problem) -> str:
        """Whether TRL's `prompts` and `completions` are passed as text or as messages."""
        if self.reward.completions != "auto":
            return self.reward.completions
        # TRL decides by the row alone. Here a text prompt is also a chat, so an annotation may ask for messages.
        return "text" if isinstance(problem.prompt, str) and self.signature.annotated_form != "messages" else "messages"

    def _offered(
        self, problem: Problem, replies: Sequence[Reply], context: ScoringContext
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """What `**kwargs` gets, and what only a parameter of that name gets."""
        # As from `datasets`, a key that this row lacks is None. A parameter's own default comes before that.
        optional = self.signature.names - self.signature.required
        offered_anyway = {
            "data_source",
            "reasoning",
            "final",
            *["answer", "ground_truth"] * (problem.answer is not None),
        }
        nulls = dict.fromkeys(name for name in problem.absent if name not in optional and name not in offered_anyway)
        problem = replace(problem, columns=nulls | problem.columns) if nulls else problem
        if problem.answer_column and self.reward.name not in BUILT_IN:  # `code` may read its tests from such a column.
            overridden = {"answer", "ground_truth"} & (problem.columns.keys() - {problem.answer_column})
            problem = replace(problem, columns=problem.columns | dict.fromkeys(overridden, problem.answer))
        style, reply = self.signature.style, replies[0]
        answer = {} if problem.answer is None else {"answer": problem.answer}
        progress = {"step": context.step, "max_new_tokens": context.max_new_tokens}
        if style == "own":
            about_reply: dict[str, Any] = {"completion_ids": reply.ids.tolist(), "truncated": reply.truncated}
            about_reply |= {
                "transcript": reply.transcript,
                "environment_reward": reply.episode and reply.episode.reward,
            }
            about_reply |= split_reply(reply.text, reply.begins_in_reasoning)._asdict()
            usual = problem.row | {"completion": reply.text}
            return usual, _verl(problem, reply) | about_reply | progress | {"messages": problem.messages}
        if style == "trl":
            columns = problem.columns | answer if problem.answer_column else answer | problem.columns
            return self._trl(problem, columns, replies, context), progress
        # An optional parameter such as `score=1.0` is not meant for a column of that name.
        columns = {name: value for name, value in (answer | problem.columns).items() if name in self.signature.required}
        if style == "verl":
            return _verl(problem, reply), columns | progress
        each = [_verl(problem, reply) for reply in replies]
        return {
            plural: [one[name] for one in each] for plural, name in _VERL_PLURALS.items() if name in each[0]
        }, progress

    def _trl(
        self, problem: Problem, columns: dict[str, Any], replies: Sequence[Reply], context: ScoringContext
    ) -> dict[str, Any]:
        as_text, count = self.form(problem) == "text", len(replies)
        return {name: [value] * count for name, value in columns.items() if name not in ("prompt", "completion")} | {
            "prompts": [problem.text if as_text else problem.messages] * count,
            "completions": [r.text if as_text else r.transcript for r in replies],
            "completion_ids": [reply.ids.tolist() for reply in replies],
            "trainer_state": SimpleNamespace(
                global_step=max(context.step - 1, 0), max_steps=context.steps, epoch=context.epoch
            ),
            # The reward's process replaces these with functions.
            "log_metric": None,
            "log_extra": None,
        }


def _verl(problem: Problem, reply: Reply) -> dict[str, Any]:
    columns, reward_model = problem.columns, problem.columns.get("reward_model")
    holder = reward_model if isinstance(reward_model, dict) else columns
    own = None if problem.answer_column else holder.get("ground_truth")
    extra = columns.get("extra_info") or {}
    truth = problem.answer if own is None else own
    return {
        "solution_str": "\n".join(message["content"] for message in reply.transcript),
        "data_source": columns.get("data_source", ""),
        "extra_info": extra | {"num_turns": len(reply.transcript) + 1} if isinstance(extra, dict) else extra,
    } | ({"ground_truth": truth} if truth is not None or "ground_truth" in holder else {})


_NO_REPLY = Reply("", np.zeros(0, np.int32), False)
