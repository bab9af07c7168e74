"""Metrics that are computed from a step's rollouts alone, without the model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from grpo.algorithm.advantages import deviation
from grpo.algorithm.batch import rounds_in
from grpo.algorithm.estimates import passes
from grpo.algorithm.rollouts import Score
from grpo.algorithm.summaries import EpisodeSummary, GroupSummary
from grpo.config.recipe import Recipe

_FLAT_STEPS = 3
_REPEAT_STEPS = 50


def reward_means(groups: Sequence[GroupSummary]) -> dict[str, float | None]:
    """`mean` for the total, and one entry a reward function. Missing scores are left out."""
    scores = [completion.score for group in groups for completion in group.completions]
    columns = {"mean": [score.total for score in scores]}
    columns |= {label: [score.parts.get(label) for score in scores] for label in part_labels(groups)}
    given = {label: [value for value in values if value is not None] for label, values in columns.items()}
    return {label: sum(values) / len(values) if values else None for label, values in given.items()}


def unscored_shares(groups: Sequence[GroupSummary]) -> dict[str, float]:
    """The share of completions without a total reward and, with several rewards, without each one's score."""
    scores = [completion.score for group in groups for completion in group.completions]
    labels = [label for label in part_labels(groups) if "/" not in label]
    each = {f"unscored/{label}": fmean(part is None for part in _where_due(groups, label)) for label in labels}
    return {"unscored": fmean(score.total is None for score in scores)} | (each if len(each) > 1 else {})


def _where_due(groups: Sequence[GroupSummary], label: str) -> list[float | None]:
    """That reward's scores in the sets that have it."""
    sets = {group.set for group in groups if any(part is not None for part in group.rewards(label))}
    return [part for group in groups if group.set in sets or not sets for part in group.rewards(label)]


def by_set(groups: Sequence[GroupSummary]) -> dict[str, list[GroupSummary]]:
    """For each named set, its groups with only its own rewards' scores. A step's file has a column for every set's."""
    found: dict[str, list[GroupSummary]] = {}
    for name in sorted({group.set for group in groups if group.set}):
        own = [group for group in groups if group.set == name]
        labels = [label for label, mean in reward_means(own).items() if mean is not None and label != "mean"]
        found[name] = [
            group.with_scores(
                replace(c.score, parts={at: c.score.parts.get(at) for at in labels}) for c in group.completions
            )
            for group in own
        ]
    return found


def part_labels(groups: Sequence[GroupSummary]) -> list[str]:
    return list({label: None for group in groups for c in group.completions for label in c.score.parts})


def rollout_metrics(groups: Sequence[GroupSummary], *, are_given: bool = False) -> dict[str, float | None]:
    """Over all generated groups, including those that dynamic sampling filtered out. `are_given` is for `sft`."""
    found = _lengths(groups) if are_given else _of_samples(groups) | {"rounds": rounds_in(groups)}
    for name, own in by_set(groups).items():
        metrics = (_lengths(own) if are_given else _of_samples(own)) | {"prompts": len(own)}
        found |= {f"train/{name}/{'reward' if key == 'reward/mean' else key}": value for key, value in metrics.items()}
    return found


def _lengths(groups: Sequence[GroupSummary]) -> dict[str, float | None]:
    lengths = [completion.sampled_tokens for group in groups for completion in group.completions]
    return {"length/mean": fmean(lengths), "length/max": max(lengths), "tokens": sum(lengths)}


def _of_samples(groups: Sequence[GroupSummary]) -> dict[str, float | None]:
    completions = [completion for group in groups for completion in group.completions]
    taught = [completion for completion in completions if completion.teacher_logprob is not None]
    return {
        **{f"reward/{label}": mean for label, mean in reward_means(groups).items()},
        "reward/std": fmean(deviation(group.rewards()) for group in groups),
        # The mean negative log-probability of the sampled tokens is an unbiased estimate of the entropy.
        "entropy": -sum(c.logprob for c in completions) / max(sum(c.sampled_tokens for c in completions), 1),
        **_lengths(groups),
        "truncated": fmean(completion.truncated for completion in completions),
        **unscored_shares(groups),
        "no_spread": fmean(not group.has_spread() for group in groups),
        **(
            {"teacher_kl": sum(c.loss for c in taught) / max(sum(c.sampled_tokens for c in taught), 1)}
            if taught
            else {}
        ),
        **_episode_metrics([c.episode for c in completions if c.episode]),
    }


def _episode_metrics(episodes: Sequence[EpisodeSummary]) -> dict[str, float]:
    if not episodes:
        return {}
    return {
        "turns/mean": fmean(episode.turns for episode in episodes),
        "turns/at_limit": fmean(episode.ending == "turns" for episode in episodes),
        "tools/calls": fmean(episode.calls for episode in episodes),
        "tools/errors": fmean(episode.errors for episode in episodes),
    }


def stall_warning(lines: Sequence[Mapping[str, Any]]) -> str | None:
    """Warns after `_FLAT_STEPS` steps in which no group's rewards differ, and then every `_REPEAT_STEPS`."""
    flat = next((count for count, line in enumerate(reversed(lines)) if line.get("no_spread") != 1), len(lines))
    if flat % _REPEAT_STEPS != _FLAT_STEPS:
        return None
    last, reasons = lines[-1], []
    if last["reward/mean"] is None:
        reasons.append("no reward gives a score")
    elif all(line["reward/mean"] == last["reward/mean"] for line in lines[-flat:]):
        reasons.append(
            f"every completion gets {last['reward/mean']:.3g}, so the task is too hard or too easy, "
            "or the reward looks for a format that the prompt does not ask for"
        )
    else:
        reasons.append("each prompt is always or never solved, or the reward does not depend on the completion")
    if last["truncated"] > 0.5:
        reasons.append(f"{last['truncated']:.0%} of the completions are cut off by `rollout.max_new_tokens`")
    if last["entropy"] < 0.05:
        reasons.append("the completions hardly differ, which a higher `rollout.temperature` would change")
    return (
        f"For {flat} steps no group has had rewards that differ, so there is nothing to learn from. "
        f"Likely reasons: {'; '.join(reasons)}. `grpoflow samples` shows the completions."
    )


def has_learned_its_task(lines: Sequence[Mapping[str, Any]], groups: Sequence[GroupSummary], recipe: Recipe) -> bool:
    """Whether all completions of the latest step, which are `groups`, pass, and some earlier step's reward was lower.

    A score above both its pass mark and 1 is on a scale whose top is unknown, so the model may as well be stuck there.
    """
    marks = recipe.pass_marks("train")

    def is_solved(score: Score, own: Mapping[str, float]) -> bool:
        return passes(score, own) and all((score.parts[label] or 0) <= max(mark, 1) for label, mark in own.items())

    means = [line["reward/mean"] for line in lines if line.get("reward/mean") is not None]
    all_pass = all(marks[g.set] and is_solved(c.score, marks[g.set]) for g in groups for c in g.completions)
    return bool(groups) and all_pass and min(means) < means[-1]
