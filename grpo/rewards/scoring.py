"""Calls the reward functions with what their parameters ask for, and checks what comes back."""

import inspect
import math
import reprlib
import traceback
from collections.abc import Callable
from typing import Any, SupportsFloat

from grpo.errors import BadInput, RewardFailed, some_of, suggestion
from grpo.problems import Problem
from grpo.recipe import Reward
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.code import RewardCode
from grpo.rollouts import Score


class Scorer:
    def __init__(self, code: RewardCode) -> None:
        self._rewards = [_BoundReward(*pair) for pair in zip(code.rewards, code.functions(), strict=True)]

    def score(self, attempts: list[tuple[Problem, str]]) -> list[Score]:
        scores = []
        for problem, completion in attempts:
            parts = {reward.spec.label: reward(problem, completion) for reward in self._rewards}
            weighted = [r.spec.weight * part for r in self._rewards if (part := parts[r.spec.label]) is not None]
            scores.append(Score(sum(weighted) if weighted else None, parts))
        return scores

    def check(self, problems: list[Problem]) -> None:
        """Finds now the rows that would stop the run when their turn came."""
        for reward in self._rewards:
            for problem in problems:
                reward.check(problem)


class _BoundReward:
    def __init__(self, spec: Reward, function: Callable[..., Any]) -> None:
        self.spec, self._function = spec, function
        if inspect.iscoroutinefunction(function):
            raise BadInput(f"The reward `{spec.label}` is async. Rewards are plain functions.")
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._names = {p.name for p in named}
        self._required = {p.name for p in named if p.default is p.empty} - {"completion", *spec.args}
        if "completion" not in self._names and not self._takes_all:
            raise BadInput(f"The reward `{spec.label}` has no parameter `completion`, so it cannot see the reply.")
        for name in spec.args:
            if name not in self._names and not self._takes_all:
                raise BadInput(f"The reward `{spec.label}` takes no `{name}`.{suggestion(name, self._names)}")

    def check(self, problem: Problem) -> None:
        label = self.spec.label
        if missing := self._required - problem.columns.keys():
            raise BadInput(
                f"{problem.origin}: the reward `{label}` needs `{some_of(missing)}`, "
                f"but the row has only {some_of(problem.columns, 10)}."
            )
        if self.spec.name not in BUILT_IN:
            return
        answer = problem.columns.get("answer")
        if not isinstance(answer, str) or not answer.strip():
            raise BadInput(
                f"{problem.origin}: the reward `{label}` needs `answer` as text or a number, not {answer!r}."
            )
        if self.spec.name == "number":
            try:
                self._function("", answer, **self.spec.args)
            except ValueError as error:
                raise BadInput(f"{problem.origin}: for the reward `number`, {error}.") from None

    def __call__(self, problem: Problem, completion: str) -> float | None:
        offered = problem.columns | self.spec.args | {"completion": completion}
        arguments = offered if self._takes_all else {name: offered[name] for name in self._names & offered.keys()}
        try:
            value = self._function(**arguments)
            score = float(value) if isinstance(value, SupportsFloat) else math.nan
        except (Exception, SystemExit) as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            trace = "".join(traceback.format_exception(type(error), error, own_frames))
            happened = f"raised {type(error).__name__}: {error}"
            raise RewardFailed(f"{self._describe(problem, happened, completion)}\n{trace}") from None
        if value is None:
            return None
        if not math.isfinite(score):
            happened = f"returned {reprlib.repr(value)}, which is neither a finite number nor None"
            raise RewardFailed(self._describe(problem, happened, completion))
        return score

    def _describe(self, problem: Problem, happened: str, completion: str) -> str:
        return f"On {problem.origin}, the reward `{self.spec.label}` {happened}\nCompletion: {completion[:500]!r}"
