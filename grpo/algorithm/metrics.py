"""Metrics that are computed from a step's rollouts alone, without the model."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from grpo.algorithm.advantages import deviation
from grpo.algorithm.batch import rounds_in
from grpo.algorithm.summaries import EpisodeSummary, GroupSummary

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
    each = {f"unscored/{label}": fmean(score.parts.get(label) is None for score in scores) for label in labels}
    return {"unscored": fmean(score.total is None for score in scores)} | (each if len(each) > 1 else {})


def part_labels(groups: Sequence[GroupSummary]) -> list[str]:
    return list({label: None for group in groups for c in group.completions for label in c.score.parts})


def rollout_metrics(groups: Sequence[GroupSummary]) -> dict[str, float | None]:
    """Over all generated groups, including those that dynamic sampling filtered out."""
    completions = [completion for group in groups for completion in group.completions]
    lengths = [completion.sampled_tokens for completion in completions]
    return {
        **{f"reward/{label}": mean for label, mean in reward_means(groups).items()},
        "reward/std": fmean(deviation(group.rewards()) for group in groups),
        # The mean negative log-probability of the sampled tokens is an unbiased estimate of the entropy.
        "entropy": -sum(completion.logprob for completion in completions) / max(sum(lengths), 1),
        "length/mean": fmean(lengths),
        "length/max": max(lengths),
        "tokens": sum(lengths),
        "truncated": fmean(completion.truncated for completion in completions),
        **unscored_shares(groups),
        "no_spread": fmean(not group.has_spread() for group in groups),
        "rounds": rounds_in(groups),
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
