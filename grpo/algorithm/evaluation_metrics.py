"""The `eval/` metrics: for all of an evaluation's prompts together, and for each named set."""

from collections.abc import Sequence

from grpo.algorithm.estimates import majority_vote, mean_and_stderr, pass_at, passes
from grpo.algorithm.metrics import by_set, reward_means, unscored_shares
from grpo.algorithm.summaries import GroupSummary
from grpo.config.recipe import Recipe

Metrics = dict[str, float | None]


def evaluation_metrics(
    groups: Sequence[GroupSummary], series: int, trained_on: float, recipe: Recipe | None = None
) -> Metrics:
    """Without the recipe, there are only the means."""
    totals = [total for group in groups for total in group.rewards() if total is not None]
    found = _results(groups, recipe) | {"lowest": min(totals, default=None), "highest": max(totals, default=None)}
    for name, own in by_set(groups).items():
        found |= {f"{name}/{key}": value for key, value in (_results(own, recipe) | {"prompts": len(own)}).items()}
    return {f"eval/{key}": value for key, value in (found | {"series": series, "trained_on": trained_on}).items()}


def _results(groups: Sequence[GroupSummary], recipe: Recipe | None) -> Metrics:
    if recipe and recipe.evaluates_by_loss:
        sums = [sum(c.loss for c in group.completions) for group in groups]
        return {"reward": None} | _estimate(
            "loss", sums, [sum(c.sampled_tokens for c in g.completions) for g in groups]
        )
    found = {"reward" + f"/{label}" * (label != "mean"): mean for label, mean in reward_means(groups).items()}
    found |= unscored_shares(groups)
    if recipe is None:
        return found
    given = [[total for total in group.rewards() if total is not None] for group in groups]
    found["reward_stderr"] = mean_and_stderr([*map(sum, given)], [*map(len, given)])[1]
    marks = recipe.pass_marks("eval")
    if not all(marks[group.set] for group in groups):
        return found
    passed = [[passes(c.score, marks[group.set]) for c in group.completions] for group in groups]
    for k in recipe.evaluate.pass_at:
        found |= _estimate(f"pass@{k}", [pass_at(k, own) for own in passed], [1] * len(groups))
    answers = [[c.score.answer for c in group.completions] for group in groups]
    voting = {group.set for group, own in zip(groups, answers, strict=True) if any(one is not None for one in own)}
    if all(group.set in voting for group in groups):
        found |= _estimate(f"maj@{recipe.evaluate.samples}", [*map(majority_vote, answers, passed)], [1] * len(groups))
    return found


def _estimate(name: str, totals: Sequence[float], counts: Sequence[int]) -> Metrics:
    return dict(zip((name, f"{name}_stderr"), mean_and_stderr(totals, counts), strict=True))
