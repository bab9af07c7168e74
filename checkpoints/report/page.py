"""report.html: curves, stage times, recoveries and samples in one file that needs no network and runs no script."""

import functools
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from checkpoints.files import write_whole
from checkpoints.history import breaks_in, evaluations_of
from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.journal import Journal
from checkpoints.lines import Line
from checkpoints.report.charts import COLOURS, chart, reward_chart
from checkpoints.run_folder import RunFolder, RunRecord
from grpo.algorithm.evaluations import Evaluation, comparable, training_reward_in_words
from grpo.algorithm.results_table import results_table
from grpo.algorithm.rollouts import Completion, Group
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import dump_recipe
from grpo.config.redaction import redacted
from grpo.errors import Damaged
from grpo.units import duration

_CHART_SIZE = (380, 220)
_STAGES = ("generate", "score", "teach", "train", "refit", "checkpoint")
_SAMPLES, _SETS, _EVENTS, _CHARACTERS = 3, 20, 200, 4000
_CHARTS = {
    "Completion length, in tokens": {"length/mean": "mean", "length/max": "longest"},
    "Shares": {"no_spread": "groups without spread", "truncated": "cut off", "unscored": "unscored"},
    "Entropy, in nats a token": {"entropy": "entropy", "entropy/exact": "exact"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "KL from the base model": {"kl": "kl"},
    "Clip fraction": {"clip_fraction": "share of tokens"},
    "Trainer against generator": {
        "logprob_error": "logprob_error (1 is perfect)",
        "logprob_error/fresh": "on fresh tokens",
    },
    "Age of the tokens, in versions": {"age/mean": "mean", "age/max": "oldest"},
    "Routers against the generator's": {"router_mismatch": "share that would have chosen other experts"},
    "Learning rate": {"lr": "lr"},
    "Seconds": {f"time/{name}": name for name in ("step", "generate", "score", "train")},
    "Generated tokens a second": {"time/tokens_per_second": "over the whole step"},
}


def write_report(folder: RunFolder, record: RunRecord, metrics: list[Line]) -> None:
    recipe, events = record.recipe, folder.events.read()
    evaluations = evaluations_of(folder, metrics)
    breaks = breaks_in(folder, evaluations)
    trained = [line for line in metrics if line.get("reward/mean") is not None]
    page = _template().render(
        name=folder.path.name,
        record=record,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC",
        evaluations=comparable(evaluations),
        rewards=[training_reward_in_words(line) for line in trained if line["step"] > max(breaks, default=0)],
        breaks=breaks,
        charts=_charts(metrics, recipe, evaluations, breaks),
        results=next((results_table(one) for one in evaluations[-1:] if one.is_detailed or not recipe.steps), None),
        times=_times(metrics),
        faults=sum(event["event"] == "fault" for event in events),
        warnings=[event for event in events if event["event"] == "warning"][-3:],
        events=events[-_EVENTS:],
        earlier_events=max(len(events) - _EVENTS, 0),
        samples=[*_samples("Training", folder.rollouts), *_samples("Evaluation", folder.evaluations)],
        settings=dump_recipe(redacted(recipe.model_dump())),
    )
    write_whole(folder.report, page.encode(errors="backslashreplace").decode())


@functools.cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "shortened": _shortened}
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _charts(metrics: list[Line], recipe: Recipe, evaluations: list[Evaluation], breaks: list[int]) -> dict[str, str]:
    charts, labels = {"Reward": reward_chart(metrics, evaluations, breaks, *_CHART_SIZE)}, recipe.reward_labels
    if len(labels) > 1:
        charts["Each reward"] = chart(metrics, {f"reward/{label}": label for label in labels}, *_CHART_SIZE, breaks)
    for name in dict.fromkeys(one.id.name for one in recipe.sets if one.id.name):
        keys = {
            f"train/{name}/reward": "training",
            f"eval/{name}/reward": "evaluation",
            f"eval/{name}/loss": "held-out loss",
        }
        keys |= {f"eval/{name}/pass@{k}": f"pass@{k}" for k in recipe.evaluate.pass_at}
        charts[f"The set {name}"] = chart(metrics, keys, *_CHART_SIZE, breaks)
    if recipe.algorithm.is_supervised or recipe.teacher:
        title, key = ("KL from the teacher", "teacher_kl") if recipe.teacher else ("Loss", "loss")
        charts[title] = chart(metrics, {key: "training", "eval/loss": "evaluation"}, *_CHART_SIZE)
    for title, keys in _CHARTS.items():
        if any(line.get(key) for line in metrics for key in keys):
            charts[title] = chart(metrics, keys, *_CHART_SIZE)
    return {title: svg for title, svg in charts.items() if svg}


def _times(metrics: list[Line]) -> list[dict[str, Any]]:
    def total(name: str) -> float:
        return float(sum(line.get(f"time/{name}", 0) for line in metrics))

    seconds = {stage: total(stage) for stage in _STAGES}
    seconds |= {"evaluate": total("evaluate"), "between stages": max(total("step") - sum(seconds.values()), 0)}
    whole = sum(seconds.values())
    return [
        {"stage": stage, "seconds": spent, "share": 100 * spent / whole, "colour": colour}
        for (stage, spent), colour in zip(seconds.items(), COLOURS, strict=False)
        if spent
    ]


def _samples(title: str, journal: Journal) -> list[dict[str, Any]]:
    """For each set, the best and the worst of the latest scored step, from different prompts where there are enough."""
    for step in journal.steps()[:-3:-1]:
        with suppress(Damaged):
            entry, found = journal.entry(step), []
            for name in (
                sorted({one.set or "" for one in entry.summaries})[:_SETS] if entry and entry.stamp.scored else ()
            ):
                groups = [group for group in entry.groups if (group.summary.set or "") == name]  # type: ignore[union-attr]
                if best := _extremes(journal, groups, 1):
                    found.append(
                        {
                            "title": title,
                            "set": name,
                            "step": step,
                            "Best": best,
                            "Worst": _extremes(journal, groups, -1),
                        }
                    )
            if found:
                return found
    return []


def _extremes(journal: Journal, groups: list[StoredGroup], sign: int) -> list[tuple[float, Group, Completion]]:
    """The best (`sign` 1) or worst (-1) completions. They are picked from summaries, so few groups are read."""
    rewards = [[(sign * r, at) for at, r in enumerate(group.summary.rewards()) if r is not None] for group in groups]
    tops = [(*max(own), group) for own, group in zip(rewards, groups, strict=True) if own]
    chosen = sorted(tops, key=lambda top: -top[0])[:_SAMPLES]
    read = journal.read_groups(group for _, _, group in chosen)
    return [(sign * reward, group, group.completions[at]) for (reward, at, _), group in zip(chosen, read, strict=True)]


def _shortened(text: str) -> str:
    """Cuts out the middle, because the answer is at the end."""
    if len(text) <= _CHARACTERS:
        return text
    return f"{text[: _CHARACTERS // 2]}\n[… {len(text) - _CHARACTERS:,} characters …]\n{text[-_CHARACTERS // 2 :]}"
