"""What an evaluation found, which evaluations can be compared, and which of those is the best."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from grpo.algorithm.metrics import reward_means, unscored_shares
from grpo.algorithm.summaries import GroupSummary
from grpo.config.recipe import Recipe
from grpo.config.user_code import digest
from grpo.data.settings import PROMPT_SETTINGS
from grpo.rewards import built_in


class Evaluation(BaseModel):
    step: int
    reward: float | None
    """The mean over the completions that have a score."""
    unscored: float = 0.0
    unscored_by_reward: dict[str, float] = {}
    lowest: float | None = None
    highest: float | None = None
    series: int = 0
    """Equal for evaluations with the same rewards, data and settings."""
    trained_on: float = 0.0
    """The share of its prompts that are also in the training data."""

    @classmethod
    def of_line(cls, line: Mapping[str, Any]) -> "Evaluation":
        own = {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}
        shares = {key.removeprefix("unscored/"): share for key, share in own.items() if key.startswith("unscored/")}
        return cls(step=line["step"], unscored_by_reward=shares, **own)

    @property
    def name(self) -> str:
        return "training-set" if self.trained_on == 1 else "evaluation" if self.trained_on else "held-out"

    @property
    def title(self) -> str:
        return self.name.replace("-", " ").capitalize()

    @property
    def result(self) -> str:
        return mean_in_words(self.reward, self.unscored, self.unscored_by_reward)


def evaluation_metrics(groups: Sequence[GroupSummary], series: int, trained_on: float) -> dict[str, float | None]:
    totals = [total for group in groups for total in group.rewards() if total is not None]
    found = {"reward" + f"/{label}" * (label != "mean"): mean for label, mean in reward_means(groups).items()}
    found |= {"lowest": min(totals, default=None), "highest": max(totals, default=None), **unscored_shares(groups)}
    return {f"eval/{key}": value for key, value in (found | {"series": series, "trained_on": trained_on}).items()}


def mean_in_words(mean: float | None, unscored: float, by_reward: Mapping[str, float]) -> str:
    """Formats the mean, with the share of completions that were scored if some were not."""
    shares = [f"{percent(1 - unscored)} scored"] * bool(unscored)
    shares += [f"{percent(1 - share)} scored by {label}" for label, share in by_reward.items() if share > unscored]
    return ("none" if mean is None else f"{mean:.3f}") + (f" ({', '.join(shares)})" if shares else "")


def training_reward_in_words(line: Mapping[str, Any]) -> str:
    shares = {key.removeprefix("unscored/"): share for key, share in line.items() if key.startswith("unscored/")}
    return mean_in_words(line.get("reward/mean"), line.get("unscored", 0.0), shares)


def percent(share: float) -> str:
    """Never 100% for less than all."""
    return f"{share:.0%}" if share == 1 else f"{min(share, 0.99):.0%}"


def conditions(recipe: Recipe, fingerprints: Mapping[str, str | None], version: int = built_in.VERSION) -> str:
    """A fingerprint of all that decides an evaluation's result, other than the weights and chance.

    `version` is that of the built-in rewards.
    """
    uses_built_in = any(reward.name in built_in.BUILT_IN for reward in recipe.rewards)
    code = [*(fingerprints.get(key) for key in ("data.eval", "rewards", "tools")), version * uses_built_in]
    sampling = recipe.evaluate.model_dump(exclude={"every"})
    sampling["max_new_tokens"] = recipe.evaluate.max_new_tokens or recipe.rollout.max_new_tokens
    prompts = recipe.redacted().data.model_dump(include={*PROMPT_SETTINGS, *recipe.data.readings, "max_prompt_tokens"})
    turns = recipe.turns.model_dump(exclude={"timeout", "concurrency"})
    return digest([code, sampling, prompts, turns])


def comparable(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The evaluations that are in the same series as the latest one."""
    return [evaluation for evaluation in evaluations if evaluation.series == evaluations[-1].series]


def best_of(series: Sequence[Evaluation], steps: Collection[int] | None = None) -> Evaluation | None:
    """The best evaluation, among `steps` if given. The later one wins a tie.

    A missing score counts for less than any that was given, so that no model gains by making its reward fail.
    """
    scores = [value for one in series for value in (one.lowest, one.highest, one.reward) if value is not None]
    lowest = min(scores, default=0.0)
    spread = max(scores, default=0.0) - lowest or 1.0

    def merit(one: Evaluation) -> tuple[float, float, int]:
        assert one.reward is not None
        partly = sum(max(share - one.unscored, 0) for share in one.unscored_by_reward.values())
        value = (1 - one.unscored) * one.reward + one.unscored * (lowest - spread) - partly * spread
        return value, -one.unscored - partly, one.step

    candidates = [one for one in series if one.reward is not None and (steps is None or one.step in steps)]
    return max(candidates, key=merit, default=None)
