"""Goes through the rows that a run will draw: checks each for its rewards, and finds those that are too long."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from checkpoints.inputs import Inputs
from grpo.algorithm.order import draws_before
from grpo.algorithm.seeding import problem_order
from grpo.config.recipe import Recipe
from grpo.data.demonstrations import ConversationMeasurer
from grpo.data.files import require_plain_number
from grpo.data.lengths import Examined, PromptMeasurer, examine
from grpo.data.problems import Problem, SetId, Split
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from grpo.planning.architecture import Architecture
from grpo.planning.plan import length_limit
from grpo.rewards.arguments import Caller
from grpo.rewards.row_tests import require_names_in


def examine_prompts(
    inputs: Inputs,
    architecture: Architecture,
    tokenizer_of: Callable[[SetId], Tokenizer],
    callers: Mapping[SetId, list[Caller]],
) -> dict[Split, Examined]:
    recipe, found = inputs.recipe, dict[Split, Examined]()
    for split, mixture in inputs.used_splits.items():
        limit, found[split] = length_limit(recipe, architecture, split), Examined(0, [], 0)
        kind = ConversationMeasurer if recipe.has_given_replies(split) else PromptMeasurer
        counts = _drawn(recipe) if split == "train" and not recipe.data.rest_solved else map(len, mixture.sets)
        for data, start, needed in zip(mixture.sets, mixture.starts, counts, strict=False):
            rounds = range(recipe.algorithm.method.rounds)
            shuffled = (problem_order(recipe.seed, at, 0, len(data), data.id.name) for at in rounds)
            is_played = inputs.turn_code.of(data.id).environment is not None
            own = examine(
                data,
                shuffled if split == "train" else [np.arange(len(data))],
                needed,
                measurer := kind(tokenizer_of(data.id), limit),
                partial(_check, callers[data.id], recipe.data.strict, is_played),
            )
            if len(own.too_long) == own.count:
                where = f"`data.{split}`" + (f", the set `{data.id.name}`" if data.id.name else "")
                raise BadInput(f"{where}: every prompt is longer than the {limit} tokens that there is room for.")
            found[split] = found[split].followed_by(
                replace(own, longest=max(own.longest, measurer.largest_tree)), start
            )
    return found


def _drawn(recipe: Recipe) -> list[int]:
    return draws_before([one.weight for one in recipe.sets_of("train")], recipe.steps * recipe.rollout.prompts)


def _check(callers: list[Caller], is_strict: bool, is_played: bool, problem: Problem) -> None:
    for caller in callers:
        caller.check(problem)
        if caller.reward.name == "math" and is_strict:
            require_plain_number(problem)
        if caller.reward.name == "code" and is_strict and not is_played:
            require_names_in(problem, caller.reward.args.get("column"))
