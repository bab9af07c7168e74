"""Runs the rewards on a step's saved samples in this very process, where `breakpoint()` works. It writes nothing."""

import asyncio
import bdb
import copy
import inspect
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from checkpoints.inputs import Inputs, read_inputs
from checkpoints.run_folder import RunFolder, home_of
from flows.commands.samples import chosen_groups
from flows.terminal import columns, say, scores
from grpo.algorithm.rollouts import Group, Score
from grpo.config.recipe_files import load_recipe
from grpo.data.mixture import Mixture
from grpo.data.problems import Problem
from grpo.errors import BadInput, RewardFailed
from grpo.planning.schedule import Schedule
from grpo.rewards.arguments import Caller, Reply, ScoringContext
from grpo.rewards.functions import load
from grpo.rewards.results import Failure, RewardResult, failure_of, outcome_of, with_log_hooks
from grpo.rewards.totals import total_score

_SHOWN, _CHARACTERS = 40, 60


def main(
    run: Path, overrides: list[str], step: int | None, groups: int | None, evaluation: bool, data_set: str | None
) -> int:
    folder = RunFolder(run.resolve())
    record = folder.require_record()
    evaluation = evaluation or not record.recipe.steps
    step, _, chosen = chosen_groups(folder, step, groups, evaluation, data_set)
    recipe = load_recipe(str(folder.recipe_file), [*overrides, f"output={folder.path}"])
    inputs = read_inputs(recipe, home_of(str(folder.recipe_file), Path.cwd()), record, is_rehearsal=True)
    key, data = ("data.eval", inputs.data.eval) if evaluation else ("data.train", inputs.data.train)
    if inputs.fingerprints[key] != record.fingerprints[key] or not all(_is_of(group, data) for group in chosen):
        raise BadInput(f"The rows of `{key}` have changed, so the saved samples cannot be matched with them.")
    for name in (
        sorted({group.set for group in chosen if group.set}) if any(o.startswith("rewards=") for o in overrides) else ()
    ):
        own = next(one.rewards for one in recipe.sets_of("eval" if evaluation else "train") if one.id.name == name)
        if not all(reward in own for reward in recipe.rewards):
            raise BadInput(f"The set `{name}` has rewards of its own. Replace those with {key}.{name}.rewards=[...].")
    os.chdir(inputs.workdir)  # As a worker has them.
    os.environ.update(recipe.cluster.variables)
    with asyncio.Runner() as loop:
        scorer = _ForegroundScorer(inputs, Schedule(recipe).scoring_context(step, len(data), evaluation), loop)
        try:
            found = [scorer.scores(data[group.problem_index], group) for group in chosen]
        except bdb.BdbQuit:
            return 1
    say(*_changes(step, chosen, found))
    return 0


def _is_of(group: Group, data: Mixture) -> bool:
    """`evaluate.prompts` changes which row a number stands for. A template changes only the prompt."""
    if group.problem_index >= len(data):
        return False
    problem, is_played = data[group.problem_index], group.completions[0].episode is not None
    is_alike = group.prompt.startswith(problem.text) or (
        is_played if group.answer is None else group.answer == str(problem.answer)
    )
    return is_alike and problem.set.name == group.set


class _ForegroundScorer:
    """One call at a time, with no time limit and no retries."""

    def __init__(self, inputs: Inputs, context: ScoringContext, loop: asyncio.Runner) -> None:
        self._code, self._context, self._loop = inputs.rewards, context, loop
        self._loaded = [*map(load, inputs.rewards.definitions)]

    def scores(self, problem: Problem, group: Group) -> list[Score]:
        replies, own = [*map(Reply.of, group.completions)], self._code.of_sets[problem.set]
        results: list[list[RewardResult]] = [[] for _ in replies]
        for at, reward in own:
            function, signature = self._loaded[at]
            (caller := Caller(reward, signature)).check(problem)
            calls = [replies] if signature.takes_groups else [[reply] for reply in replies]
            found = [result for some in calls for result in self._call(function, caller, problem, some)]
            results = [[*earlier, result] for earlier, result in zip(results, found, strict=True)]
        return [total_score([reward for _, reward in own], *pair) for pair in zip(replies, results, strict=True)]

    def _call(
        self, function: Callable[..., Any], caller: Caller, problem: Problem, replies: list[Reply]
    ) -> list[RewardResult]:
        count = len(replies) if caller.signature.takes_groups else None
        arguments, logged = with_log_hooks(copy.deepcopy(caller.arguments(problem, replies, self._context)), count)
        try:
            returned = function(**arguments)
            outcome = outcome_of(self._loop.run(returned) if inspect.iscoroutine(returned) else returned, count, logged)
        except bdb.BdbQuit:
            raise
        except Exception as error:
            outcome = failure_of(error)
        if isinstance(outcome, Failure):
            raise RewardFailed(caller.describe(outcome, problem, replies))
        return outcome


def _changes(step: int, groups: Sequence[Group], found: Sequence[list[Score]]) -> list[str]:
    pairs = [
        (group, c, new)
        for group, own in zip(groups, found, strict=True)
        for c, new in zip(group.completions, own, strict=True)
    ]
    changed = [(group, c, new) for group, c, new in pairs if _differ(c.score, new)]
    before, after = _mean([c.score for _, c, _ in pairs]), _mean([new for _, _, new in pairs])
    summary = (
        f"Step {step}: {len(changed)} of {len(pairs)} scores would change. The mean was {before}, and would be {after}."
    )
    rows = [
        [f"{group.set or ''} {group.id.slot}".strip(), scores(c.score), scores(new), repr(_end(c.text))]
        for group, c, new in changed[:_SHOWN]
    ]
    more = [f"And {len(changed) - _SHOWN} more."] * (len(changed) > _SHOWN)
    return [*(columns([["Group", "Saved", "Now", "Completion"], *rows]) if rows else ()), *more, summary]


def _differ(old: Score, new: Score) -> bool:
    """In the total, or in a reward's own score."""
    labels = (label for label in old.parts.keys() | new.parts.keys() if "/" not in label)
    pairs = [(old.total, new.total), *((old.parts.get(label), new.parts.get(label)) for label in labels)]
    return any(a != b and (a is None or b is None or not math.isclose(a, b)) for a, b in pairs)


def _mean(given: Sequence[Score]) -> str:
    totals = [score.total for score in given if score.total is not None]
    return f"{fmean(totals):.3f}" if totals else "none"


def _end(text: str) -> str:
    return text if len(text) <= _CHARACTERS else "…" + text[1 - _CHARACTERS :]
