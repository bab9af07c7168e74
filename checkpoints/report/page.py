"""report.html: curves, stage times, recoveries and samples in one file that needs no network and runs no script."""

import functools
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from checkpoints.files import write_whole
from checkpoints.history import breaks_in, evaluations_of
from checkpoints.lines import Line
from checkpoints.report.charts import COLOURS, chart, reward_chart
from checkpoints.report.samples import SetViews, latest_extremes, shortened
from checkpoints.run_folder import STOPS, RunFolder, RunRecord
from grpo.algorithm.evaluations import Evaluation, comparable, training_reward_in_words
from grpo.algorithm.results_table import results_table
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import dump_recipe
from grpo.config.redaction import redacted
from grpo.units import duration

_CHART_SIZE = (380, 220)
_STAGES = ("generate", "score", "teach", "train", "refit", "checkpoint")
_EVENTS = 200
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
        failures=sum(event["event"] == "failed" for event in events),
        lost=sum(event["seconds"] for event in events if event["event"] == "recovered"),
        warnings=[event for event in events if event["event"] == "warning"][-3:],
        events=_with_waits(events)[-_EVENTS:],
        earlier_events=max(len(events) - _EVENTS, 0),
        samples={
            "Training": latest_extremes(folder.rollouts, SetViews(folder, recipe, "train")),
            "Evaluation": latest_extremes(folder.evaluations, SetViews(folder, recipe, "eval")),
        },
        settings=dump_recipe(redacted(recipe.model_dump())),
    )
    write_whole(folder.report, page.encode(errors="backslashreplace").decode())


@functools.cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "shortened": shortened}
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


def _with_waits(events: list[Line]) -> list[Line]:
    """A resume costs the time since the run stopped, where that is known. A killed run could not note it."""
    found, stopped = [], None
    for event in events:
        if event["event"] in STOPS:
            stopped = datetime.fromisoformat(event["time"])
        elif event["event"] == "resumed" and stopped:
            event = event | {"seconds": (datetime.fromisoformat(event["time"]) - stopped).total_seconds()}
            stopped = None
        found.append(event)
    return found
