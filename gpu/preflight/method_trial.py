"""Tries the user's advantage and loss functions on a small made-up batch, before anything is reserved."""

import numpy as np
import torch

from grpo.algorithm.custom import LOSS_ARGUMENTS, CustomAdvantage, CustomLoss
from grpo.algorithm.method_code import MethodCode
from grpo.algorithm.rollouts import Outcome, Score
from grpo.config.recipe import Recipe
from grpo.errors import BadInput, PermanentError

_TOKENS = (1, 3, 7)


def try_method(code: MethodCode, recipe: Recipe) -> None:
    try:
        if code.advantage:
            _try_advantage(CustomAdvantage(code.advantage, recipe, absent_score=0.5), recipe)
        if code.loss:
            _try_loss(CustomLoss(code.loss), recipe)
    except BadInput:
        raise
    except PermanentError as error:
        raise BadInput(f"On a made-up batch, {error}") from None


def _try_advantage(function: CustomAdvantage, recipe: Recipe) -> None:
    """Also with equal rewards, and with a single one, where a standard deviation is zero or undefined."""
    size = recipe.rollout.group
    for data_set in recipe.sets_of("train"):
        labels = [reward.label for reward in data_set.rewards]
        for rewards in ([at % 3 / 2 for at in range(size)], [1.0] * size, [1.0]):
            scores = (Score(reward, dict.fromkeys(labels, reward)) for reward in rewards)
            function.of_group(
                [Outcome(score, 1 + at, at == 1) for at, score in enumerate(scores)], 0.5, data_set.id.name
            )


def _try_loss(function: CustomLoss, recipe: Recipe) -> None:
    needs = {
        "reference_logprobs": ("`algorithm.kl` above 0", recipe.algorithm.kl),
        "teacher_logprobs": ("a `teacher`", recipe.teacher),
        "generator_logprobs": ("sampled completions, which `sft` has not", not recipe.algorithm.is_supervised),
    }
    for name, (what, is_there) in needs.items():
        if name in function.names and not is_there:
            raise BadInput(f"{function.title} asks for `{name}`, which needs {what}.")
    owner = torch.arange(len(_TOKENS)).repeat_interleave(torch.tensor(_TOKENS))
    arguments = {name: torch.linspace(-2, -0.1 * at, len(owner)) for at, name in enumerate(LOSS_ARGUMENTS, 1)}
    arguments |= {"advantages": owner - 1.0, "entropy": torch.linspace(0.1, 2, len(owner))}
    arguments["old_logprobs"] = arguments["logprobs"].clone()  # As in a step's first update.
    leaves = [arguments[name].requires_grad_() for name in ("logprobs", "entropy")]
    losses = function.of_tokens(arguments, [np.ones(count, bool) for count in _TOKENS])
    gradient = torch.cat(torch.autograd.grad(losses.sum(), leaves, materialize_grads=True))
    if not (losses.isfinite().all() and gradient.isfinite().all()):
        raise PermanentError(f"{function.title} or its gradient is not finite, for completions of {_TOKENS} tokens.")
    if not gradient.any():
        raise PermanentError(f"{function.title} has no gradient. It must be computed from `logprobs` or `entropy`.")
