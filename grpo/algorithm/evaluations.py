"""What an evaluation found, which evaluations can be compared, and which of those is the best."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from grpo.config.recipe import Recipe
from grpo.config.user_code import digest
from grpo.data.settings import PROMPT_SETTINGS
from grpo.rewards import built_in
from grpo.units import duration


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
    metrics: dict[str, float] = {}
    """All that it has measured, by the keys of metrics.jsonl."""

    @classmethod
    def of_line(cls, line: Mapping[str, Any]) -> "Evaluation":
        own = {key.removeprefix("eval/"): value for key, value in line.items() if key.startswith("eval/")}
        shares = {key.removeprefix("unscored/"): share for key, share in own.items() if key.startswith("unscored/")}
        metrics = {f"eval/{key}": value for key, value in own.items() if value is not None}
        return cls(step=line["step"], unscored_by_reward=shares, metrics=metrics, **own)

    @property
    def name(self) -> str:
        return "training-set" if self.trained_on == 1 else "evaluation" if self.trained_on else "held-out"

    @property
    def title(self) -> str:
        return self.name.replace("-", " ").capitalize()

    @property
    def measure(self) -> str:
        return "loss" if "eval/loss" in self.metrics else "reward"

    @property
    def sets(self) -> list[str]:
        return [
            key.split("/")[1] for key in self.metrics if re.fullmatch(r"eval/(?!reward/|unscored/)[^/]+/prompts", key)
        ]

    @property
    def is_detailed(self) -> bool:
        """Whether it has more to show than one mean."""
        return bool(self.sets) or any(key.startswith(("eval/pass@", "eval/maj@")) for key in self.metrics)

    def by(self, metric: str) -> "Evaluation":
        """With that metric in the place of the reward, and turned so that more is better."""
        if metric == "eval/reward":
            return self
        value, (start, is_a_mean, _) = self.metrics.get(metric), f"{metric}/".partition("/reward/")
        value = -value if value is not None and metric.endswith("/loss") and not is_a_mean else value
        unscored = self.metrics.get(f"{start}/unscored", 0.0) if is_a_mean else 0.0
        return Evaluation(step=self.step, reward=value, unscored=unscored, lowest=self.lowest, highest=self.highest)

    @property
    def result_at_step(self) -> str:
        return f"{'loss ' * (self.measure == 'loss')}{self.result} at step {self.step}"

    @property
    def result(self) -> str:
        if self.measure == "loss":
            return f"{self.metrics['eval/loss']:.3f}"
        return mean_in_words(self.reward, self.unscored, self.unscored_by_reward)


def mean_in_words(mean: float | None, unscored: float, by_reward: Mapping[str, float]) -> str:
    """Formats the mean, with the share of completions that were scored if some were not."""
    shares = [f"{percent(1 - unscored)} scored"] * bool(unscored)
    shares += [f"{percent(1 - share)} scored by {label}" for label, share in by_reward.items() if share > unscored]
    return ("none" if mean is None else f"{mean:.3f}") + (f" ({', '.join(shares)})" if shares else "")


def step_in_words(line: Mapping[str, Any], steps: int) -> str:
    parts = ["skipped" if line.get("skipped") else progress_in_words(line)]
    parts += [f"{line['length/mean']:.0f} tokens a completion"] if "length/mean" in line else []
    parts += [f"{line['truncated']:.0%} cut off"] if line.get("truncated") else []
    parts += [duration(line["time/step"])] if "time/step" in line else []
    parts += [
        f"{one.name} {one.measure} {one.result}" for one in map(Evaluation.of_line, [line] * ("eval/series" in line))
    ]
    return f"Step {line['step']} of {steps}: {', '.join(filter(None, parts))}"


def progress_in_words(line: Mapping[str, Any]) -> str | None:
    """The number that a step is judged by, with its name. None if the step has trained nothing."""
    if line.get("reward/mean") is not None:
        return f"reward {training_reward_in_words(line)}"
    if "teacher_kl" in line:
        return f"KL from the teacher {line['teacher_kl']:.3f}"
    return f"loss {line['loss']:.3f}" if "loss" in line and "reward/mean" not in line else None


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
    uses_built_in = any(reward.name in built_in.BUILT_IN for one in recipe.sets for reward in one.rewards)
    code = [*(fingerprints.get(key) for key in ("data.eval", "rewards", "tools")), version * uses_built_in]
    sampling = recipe.evaluate.model_dump(exclude={"every", "pass_at"})
    sampling["max_new_tokens"] = recipe.evaluate.max_new_tokens or recipe.rollout.max_new_tokens
    sampling |= {"temperature": recipe.rollout.temperature} if recipe.teacher and recipe.evaluates_by_loss else {}
    prompts = recipe.redacted().data.model_dump(include={*PROMPT_SETTINGS, *recipe.data.readings, "max_prompt_tokens"})
    turns = recipe.turns.model_dump(exclude={"timeout", "concurrency"})
    sets = recipe.sets_of("eval")
    named = [(one.id.name, one.reading) for one in sets if one.id.name]
    marks = [(r.label, r.pass_mark) for one in sets for r in one.rewards if r.pass_mark is not None]
    return digest([code, sampling, prompts, turns, *named, *marks])


def comparable(evaluations: Sequence[Evaluation]) -> list[Evaluation]:
    """The evaluations that are in the same series as the latest one."""
    return [evaluation for evaluation in evaluations if evaluation.series == evaluations[-1].series]


def best_of(
    series: Sequence[Evaluation], steps: Collection[int] | None = None, metric: str | None = None
) -> Evaluation | None:
    """The best evaluation, among `steps` if given. The later one wins a tie.

    A missing score counts for less than any that was given, so that no model gains by making its reward fail.
    """
    by_step = {one.step: one for one in series}
    series = [one.by(metric or f"eval/{one.measure}") for one in series]
    scores = [value for one in series for value in (one.lowest, one.highest, one.reward) if value is not None]
    lowest = min(scores, default=0.0)
    spread = max(scores, default=0.0) - lowest or 1.0

    def merit(one: Evaluation) -> tuple[float, float, int]:
        assert one.reward is not None
        partly = sum(max(share - one.unscored, 0) for share in one.unscored_by_reward.values())
        value = (1 - one.unscored) * one.reward + one.unscored * (lowest - spread) - partly * spread
        return value, -one.unscored - partly, one.step

    candidates = [one for one in series if one.reward is not None and (steps is None or one.step in steps)]
    return by_step[max(candidates, key=merit).step] if candidates else None
