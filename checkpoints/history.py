"""A run's evaluations, and the steps at which its results stop being comparable."""

from contextlib import suppress
from itertools import pairwise

from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder
from grpo.algorithm.evaluation_metrics import evaluation_metrics
from grpo.algorithm.evaluations import Evaluation
from grpo.data.settings import PROMPT_SETTINGS
from grpo.errors import Damaged

_CODE = ("rewards", "tools")
_DECIDES_EVALUATIONS = (
    *_CODE,
    *(f"data.{key}" for key in (*PROMPT_SETTINGS, "max_prompt_tokens")),
    *(f"evaluate.{key}" for key in ("prompts", "samples", "temperature", "top_", "max_new_tokens")),
    *("rollout.max_new_tokens", "turns.max"),
)
_SHAPES_TRAINING = ("rollout.", "algorithm.", "optimizer.", "data.", "turns.", "model.", "method", *_CODE)


def evaluations_of(folder: RunFolder, metrics: list[Line] | None = None) -> list[Evaluation]:
    lines = completed_lines(folder, folder.metrics.read() if metrics is None else metrics)
    return [Evaluation.of_line(line) for line in lines if "eval/reward" in line]


def completed_lines(folder: RunFolder, lines: list[Line], shift: int = 0) -> list[Line]:
    """An evaluation of format 1 has only its means. The rest is found in the folder, and its series is shifted."""
    lacking = ["eval/reward" in line and "eval/series" not in line for line in lines]
    events = folder.events.read() if any(lacking) else []
    return [
        _completed(line, folder, events, shift) if lacks else line for line, lacks in zip(lines, lacking, strict=True)
    ]


def breaks_in(folder: RunFolder, evaluations: list[Evaluation]) -> list[int]:
    """The steps after which the rewards, or the evaluation's data or settings, were others."""
    steps = {event["step"] for event in folder.events.read() if event.get("key") in _CODE}
    for one, following in pairwise(evaluations):
        if one.series != following.series and not any(one.step <= step < following.step for step in steps):
            steps.add(one.step)
    return sorted(steps)


def changed_settings(folder: RunFolder) -> list[str]:
    """Those that decide what is learned, and were not the same all through the run."""
    events = folder.events.read()
    return sorted({e["key"] for e in events if e.get("step") and e.get("key", "").startswith(_SHAPES_TRAINING)})


def _completed(line: Line, folder: RunFolder, events: list[Line], shift: int) -> Line:
    """Its series counts back from 0, that of the run's last settings."""
    later = [event for event in events if (event.get("step") or 0) >= line["step"]]
    series = shift - sum(e["event"] == "branched" or e.get("key", "").startswith(_DECIDES_EVALUATIONS) for e in later)
    warnings = (event["message"] for event in events if "also stand in the training set" in event["message"])
    counts = [[int(word.replace(",", "")) for word in text.split()[:4:3]] for text in warnings]
    trained_on = next((shared / total for shared, total in counts), 0.0)
    with suppress(Damaged):
        if (entry := folder.evaluations.entry(line["step"])) and entry.stamp.scored:
            return evaluation_metrics(entry.summaries, series, trained_on) | line
    return line | {"eval/series": series, "eval/trained_on": trained_on}
