"""Calls the user's advantage and loss functions. Each gets the tensors that its parameters name."""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from grpo.algorithm.method_code import MethodCode
from grpo.algorithm.rollouts import Outcome
from grpo.config.recipe import Recipe
from grpo.config.user_code import Definition, find, without_secrets
from grpo.errors import BadInput, PermanentError, suggestion

ADVANTAGE_ARGUMENTS = ("rewards", "lengths", "truncated", "scores", "batch_std")
LOSS_ARGUMENTS = (
    *("logprobs", "old_logprobs", "advantages", "entropy"),
    *("generator_logprobs", "reference_logprobs", "teacher_logprobs"),
)


class CustomFunction:
    def __init__(self, definition: Definition, offered: Sequence[str]) -> None:
        self._function, self.title = find(definition), f"`algorithm.{definition.label}`"
        parameters = inspect.signature(self._function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        for name in (one.name for one in named if one.name not in offered and one.default is one.empty):
            raise BadInput(
                f"{self.title} has a parameter `{name}`, and can ask only for {', '.join(offered)}."
                + suggestion(name, offered)
            )
        self.names = [one.name for one in named if one.name in offered]

    def __call__(self, arguments: Mapping[str, Any], count: int, what: str) -> torch.Tensor:
        """Returns one number for each of `count` things, which `what` names."""
        try:
            found = self._function(**{name: arguments[name] for name in self.names})
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
            raise PermanentError(without_secrets(f"{self.title} raised {error!r}\n{trace}".rstrip())) from None
        if not isinstance(found, torch.Tensor) or found.shape != (count,):
            given = f"a tensor of shape {tuple(found.shape)}" if isinstance(found, torch.Tensor) else f"{found!r:.80}"
            raise PermanentError(
                f"{self.title} must return a tensor of shape ({count},), with {what}, and not {given}."
            )
        return found.float()


class _Scores(dict[str, torch.Tensor]):
    """A reward's detail, such as `judge/style`, can be asked for in a group that has none."""

    absent: torch.Tensor

    def __missing__(self, key: str) -> torch.Tensor:
        if key.partition("/")[0] not in self:
            raise KeyError(key)
        return self.absent.clone()


class CustomAdvantage(CustomFunction):
    def __init__(self, definition: Definition, recipe: Recipe, absent_score: float = torch.nan) -> None:
        super().__init__(definition, ADVANTAGE_ARGUMENTS)
        self._labels = {one.id.name: [reward.label for reward in one.rewards] for one in recipe.sets_of("train")}
        self._absent_score = absent_score

    def of_group(
        self, outcomes: Sequence[Outcome], batch_deviation: float | None, data_set: str | None
    ) -> list[float | None]:
        """The function sees only the completions that have a reward."""
        if not (scored := [one for one in outcomes if one.score.total is not None]):
            return [None] * len(outcomes)
        given = sorted({label for one in scored for label, value in one.score.parts.items() if value is not None})
        scores = _Scores(
            {
                label: _floats([one.score.parts.get(label) for one in scored])
                for label in (*self._labels[data_set], *given)
            }
        )
        scores.absent = torch.full((len(scored),), self._absent_score)
        arguments = {
            "rewards": _floats([one.score.total for one in scored]),
            "lengths": _floats([one.tokens for one in scored]),
            "truncated": torch.tensor([one.truncated for one in scored]),
            "scores": scores,
            "batch_std": torch.tensor(batch_deviation or 0.0),
        }
        found = self(arguments, len(scored), "an advantage for each completion")
        if not found.isfinite().all():
            rewards = [one.score.total for one in scored]
            raise PermanentError(f"{self.title} gives {found.tolist()} for the rewards {rewards}, which is not finite.")
        values = iter(found.tolist())
        return [None if one.score.total is None else next(values) for one in outcomes]


class CustomLoss(CustomFunction):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition, LOSS_ARGUMENTS)

    def of_tokens(self, arguments: Mapping[str, Any], masks: Sequence[np.ndarray]) -> torch.Tensor:
        """Calls the function once for each completion, so that it cannot see how completions are batched."""
        zeros: torch.Tensor = arguments["logprobs"] * 0
        if not (sizes := [int(mask.sum()) for mask in masks if mask.any()]):  # A rank without work has a dummy token.
            return zeros
        trained = torch.from_numpy(np.flatnonzero(np.concatenate(masks))).to(zeros.device)
        pieces = {name: arguments[name][trained].split(sizes) for name in self.names}
        losses = [
            self({name: own[at] for name, own in pieces.items()}, size, "a loss for each token")
            for at, size in enumerate(sizes)
        ]
        return zeros.index_add(0, trained, torch.cat(losses))


class CustomMethod:
    def __init__(self, code: MethodCode, recipe: Recipe) -> None:
        self.advantage = CustomAdvantage(code.advantage, recipe) if code.advantage else None
        self.loss = CustomLoss(code.loss) if code.loss else None
        self.needs_entropy = bool(recipe.algorithm.entropy_bonus or (self.loss and "entropy" in self.loss.names))


def _floats(values: Sequence[float | None]) -> torch.Tensor:
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float32)
