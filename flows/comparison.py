"""Several runs side by side, for `grpoflow status`. Their results are compared at a step that all have reached."""

import re
from collections import defaultdict
from statistics import fmean, median, stdev

from checkpoints.cleaning import size_of
from checkpoints.history import evaluations_of
from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder, RunRecord
from flows.terminal import columns
from grpo.algorithm.evaluations import Evaluation, best_of, comparable, mean_in_words
from grpo.config.recipe_files import leaves
from grpo.units import duration, size

_RECENT_STEPS = 10
_CELL = 40
_AVERAGED = {"Length": "length/mean", "Entropy": "entropy", "No spread": "no_spread"}
# Each reward's own score, which its weight does not change, and what an evaluation reports for all sets or for one.
_OF_TRAINING = re.compile(r"(train/[^/]+/)?reward/(?!(mean|std)$)[^/]+|teacher_kl")
_OF_EVALUATIONS = re.compile(r"eval/((?!reward/|unscored/)[^/]+/)?(reward/[^/]+|loss|(pass|maj)@\d+)")


def compare(folders: list[RunFolder]) -> list[str]:
    """A column a run, with their results and then the settings in which they differ."""
    records, metrics = [folder.require_record() for folder in folders], [folder.metrics.read() for folder in folders]
    series = [comparable(evaluations_of(folder, own)) for folder, own in zip(folders, metrics, strict=True)]
    titles = {own[-1].title for own in series if own}
    title = titles.pop() if len(titles) == 1 else "Evaluation"
    results = [_results(*run, title) for run in zip(folders, records, metrics, series, strict=True)]
    settings, common = [_settings(record) for record in records], _at_common_steps(metrics, series)
    differing = [key for key in {k: None for s in settings for k in s} if len({s.get(key) for s in settings}) > 1]
    table = [
        ["", *(_shortened(str(folder.path)) for folder in folders)],
        *([name, *(result[name] for result in results)] for name in results[0]),
        *([name, *("-" if value is None else f"{value:.3f}" for value in values)] for name, values in common.items()),
        *([key, *(_shortened(own.get(key, "-")) for own in settings)] for key in differing),
    ]
    return [*columns(table), *_over_seeds(records, settings, common)]


def _at_common_steps(metrics: list[list[Line]], series: list[list[Evaluation]]) -> dict[str, list[float | None]]:
    """By title, a value for each run. A run that has no such step at all does not hold the others back."""
    found: dict[str, list[float | None]] = {}
    if last := min((own[-1]["step"] for own in metrics if own and own[-1]["step"]), default=0):
        first = max(last - _RECENT_STEPS + 1, 1)
        windows = [[line for line in own if first <= line["step"] <= last] for own in metrics]
        for key in {key: None for window in windows for line in window for key in line if _OF_TRAINING.fullmatch(key)}:
            values = (_values(window, key) for window in windows)
            found[f"{key}, steps {first} to {last}"] = [fmean(own) if own else None for own in values]
    by_step = [{one.step: one.metrics for one in own} for own in series]
    if any(by_step) and (shared := set.intersection(*(set(own) for own in by_step if own))):
        evaluated = [own.get(max(shared), {}) for own in by_step]
        for key in {key: None for own in evaluated for key in own if _OF_EVALUATIONS.fullmatch(key)}:
            found[f"{key}, step {max(shared)}"] = [own.get(key) for own in evaluated]
    return found


def _over_seeds(
    records: list[RunRecord], settings: list[dict[str, str]], common: dict[str, list[float | None]]
) -> list[str]:
    """A column for each group of runs that differ only in their seeds, if there is one of several runs."""
    groups: dict[str, dict[int, int]] = defaultdict(dict)
    for at, (record, own) in enumerate(zip(records, settings, strict=True)):
        groups[repr({key: value for key, value in own.items() if key not in ("seed", "steps", "publish.to")})][
            record.recipe.seed
        ] = at
    if not common or all(len(group) == 1 for group in groups.values()):
        return []

    def cell(values: list[float | None], group: dict[int, int]) -> str:
        own = [value for at in group.values() if (value := values[at]) is not None]
        return f"{fmean(own):.3f}" + (f" ± {stdev(own):.3f}" if len(own) > 1 else "") if own else "-"

    firsts = [settings[min(group.values())] for group in groups.values()]
    differing = [
        key for key in {k: None for s in firsts for k in s} if len({s.get(key) for s in firsts}) > 1 and key != "seed"
    ]
    table = [
        ["Seeds", *(", ".join(map(str, sorted(group))) for group in groups.values())],
        *([name, *(cell(values, group) for group in groups.values())] for name, values in common.items()),
        *([key, *(_shortened(own.get(key, "-")) for own in firsts)] for key in differing),
    ]
    return ["", "Mean ± standard deviation over seeds", *columns(table)]


def _results(
    folder: RunFolder, record: RunRecord, metrics: list[Line], evaluations: list[Evaluation], title: str
) -> dict[str, str]:
    def recent(key: str) -> list[float]:
        return _values(metrics, key)[-_RECENT_STEPS:]

    best = best_of(evaluations, metric=record.recipe.publish.metric)
    rewards, unscored, seconds = recent("reward/mean"), recent("unscored"), recent("time/step")
    return {
        "State": "stopped" if folder.has_vanished(record) else record.state,
        "Step": f"{record.step} of {record.recipe.steps}",
        f"{title}, last": evaluations[-1].result_at_step if evaluations else "-",
        f"{title}, best": best.result_at_step if best else "-",
        f"Reward, last {_RECENT_STEPS} steps": mean_in_words(fmean(rewards), fmean(unscored), {}) if rewards else "-",
        **{
            f"{name}, last {_RECENT_STEPS} steps": f"{fmean(values):.3f}" if (values := recent(key)) else "-"
            for name, key in _AVERAGED.items()
        },
        "A step takes": duration(median(seconds)) if seconds else "-",
        "Faults": str(sum(event["event"] == "fault" for event in folder.events.read())),
        "Size": size(size_of(folder.path)),
    }


def _settings(record: RunRecord) -> dict[str, str]:
    recipe = record.recipe
    found = {
        key: value
        for key, value in leaves(recipe.model_dump(exclude={"output"}))
        if key.rpartition(".")[2] != "rewards"
    }
    found |= {f"algorithm.{key}": value for key, value in vars(recipe.algorithm.method).items()}
    found |= {key: f"x {weight:g}" for key, weight in recipe.reward_weights.items()}
    found |= {f"{key}, fingerprint": record.fingerprints.get(key) for key in ("rewards", "tools", "method")}
    own_functions = f"{recipe.output}/functions/"  # Their files are named by their content.
    return {
        key: " ".join(str(value).replace(own_functions, "").split())
        for key, value in found.items()
        if value is not None
    }


def _values(lines: list[Line], key: str) -> list[float]:
    return [line[key] for line in lines if line.get(key) is not None]


def _shortened(text: str) -> str:
    return text if len(text) <= _CELL else "…" + text[1 - _CELL :]
