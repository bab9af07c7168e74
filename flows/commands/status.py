import os
from pathlib import Path
from statistics import fmean, median

from checkpoints.history import evaluations_of
from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder, RunRecord
from flows.terminal import columns, say, table
from grpo.algorithm.evaluations import Evaluation, best_of, comparable, mean_in_words, training_reward_in_words
from grpo.config.recipe_files import leaves, read_yaml
from grpo.config.redaction import scrubbed, secrets_in
from grpo.units import duration

_LOG_LINES = 20
_LOG_BYTES = 8000
_RECENT_STEPS = 10
_WORKERS = 12
_CELL = 40
_AVERAGED = {"Length": "length/mean", "Entropy": "entropy", "No spread": "no_spread"}


def main(runs: list[Path]) -> None:
    folders = [RunFolder(run) for run in runs]
    say(*(_describe(folders[0]) if len(folders) == 1 else _compare(folders)))


def _describe(folder: RunFolder) -> list[str]:
    record, metrics, events = folder.require_record(), folder.metrics.read(), folder.events.read()
    has_vanished = _has_vanished(folder, record)
    state = "stopped: its process is gone, and the same command resumes it" if has_vanished else record.state
    rewards = [line for line in metrics if line.get("reward/mean") is not None]
    evaluations = comparable(everything := evaluations_of(folder, metrics))
    shown = ", ".join(map(_at_step, evaluations[:1] + evaluations[1:][-3:]))
    others = len(everything) - len(evaluations)
    faults, warnings = ([event for event in events if event["event"] == kind] for kind in ("fault", "warning"))
    workers = [] if has_vanished else record.workers
    rows = [
        ("State", state),
        ("Step", f"{record.step} of {record.recipe.steps}"),
        *(("Reward", f"{training_reward_in_words(line)} at step {line['step']}") for line in rewards[-1:]),
        *((last.title, shown) for last in evaluations[-1:]),
        ("Not compared", f"{others} evaluation(s) with other rewards, data or settings" * bool(others)),
        ("Checkpoints", ", ".join(map(str, folder.checkpoints.steps())) or "none"),
        *(("Faults", f"{len(faults)}, the last in `{last['stage']}`: {last['message']}") for last in faults[-1:]),
        *(("Warning", (f"Step {w['step']}: " if w["step"] else "") + w["message"]) for w in warnings[-3:]),
        *(("Worker", f"{w.role} {w.rank} on {w.host}, pid {w.pid}") for w in workers[:_WORKERS]),
        ("Workers", f"and {len(workers) - _WORKERS} more, which run.json lists" * (len(workers) > _WORKERS)),
        *(
            ("Published", place.to + (f", commit {place.commit}" if place.commit else ""))
            for place in record.publications
        ),
        ("Report", str(folder.report) if folder.report.exists() else ""),
        ("Cause", (record.cause or "").rstrip()),
    ]
    return [*table([row for row in rows if row[1]]), *failed_worker_lines(folder)]


def _compare(folders: list[RunFolder]) -> list[str]:
    """A column a run, with their results and then the settings in which they differ."""
    records = [folder.require_record() for folder in folders]
    series = [comparable(evaluations_of(folder)) for folder in folders]
    titles = {own[-1].title for own in series if own}
    title = titles.pop() if len(titles) == 1 else "Evaluation"
    results = [_results(*run, title) for run in zip(folders, records, series, strict=True)]
    settings = [_settings(record) for record in records]
    differing = [key for key in {k: None for s in settings for k in s} if len({s.get(key) for s in settings}) > 1]
    return columns(
        [
            ["", *(_shortened(str(folder.path)) for folder in folders)],
            *([name, *(result[name] for result in results)] for name in results[0]),
            *([key, *(_shortened(own.get(key, "-")) for own in settings)] for key in differing),
        ]
    )


def _results(folder: RunFolder, record: RunRecord, evaluations: list[Evaluation], title: str) -> dict[str, str]:
    metrics = folder.metrics.read()
    best, rewards, unscored = best_of(evaluations), _recent(metrics, "reward/mean"), _recent(metrics, "unscored")
    seconds = _recent(metrics, "time/step")
    return {
        "State": "stopped" if _has_vanished(folder, record) else record.state,
        "Step": f"{record.step} of {record.recipe.steps}",
        f"{title}, last": _at_step(evaluations[-1]) if evaluations else "-",
        f"{title}, best": _at_step(best) if best else "-",
        f"Reward, last {_RECENT_STEPS} steps": mean_in_words(fmean(rewards), fmean(unscored), {}) if rewards else "-",
        **{
            f"{name}, last {_RECENT_STEPS} steps": f"{fmean(values):.3f}" if (values := _recent(metrics, key)) else "-"
            for name, key in _AVERAGED.items()
        },
        "A step takes": duration(median(seconds)) if seconds else "-",
        "Faults": str(sum(event["event"] == "fault" for event in folder.events.read())),
    }


def _settings(record: RunRecord) -> dict[str, str]:
    recipe = record.recipe
    found = dict(leaves(recipe.model_dump(exclude={"output", "rewards"})))
    found |= {f"algorithm.{key}": value for key, value in vars(recipe.algorithm.method).items()}
    found |= {f"rewards.{reward.label}": f"x {reward.weight:g}" for reward in recipe.rewards}
    found["rewards, fingerprint"] = record.fingerprints["rewards"]
    return {key: " ".join(str(value).split()) for key, value in found.items() if value is not None}


def _at_step(evaluation: Evaluation) -> str:
    return f"{evaluation.result} at step {evaluation.step}"


def _recent(metrics: list[Line], key: str) -> list[float]:
    return [line[key] for line in metrics if line.get(key) is not None][-_RECENT_STEPS:]


def _shortened(text: str) -> str:
    return text if len(text) <= _CELL else "…" + text[1 - _CELL :]


def _has_vanished(folder: RunFolder, record: RunRecord) -> bool:
    return record.state == "running" and not folder.is_in_use()


def failed_worker_lines(folder: RunFolder) -> list[str]:
    record = folder.read_record()
    if not (record and (worker := record.failed_worker)):
        return []
    log = folder.path / worker.log
    heading = f"The first worker to fail was {worker.role} {worker.rank} on {worker.host}, pid {worker.pid}."
    if not os.access(log, os.R_OK):
        return [heading]
    secrets = secrets_in(read_yaml(folder.recipe_file)) if os.access(folder.recipe_file, os.R_OK) else ()
    with log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        lines = scrubbed(stream.read().decode(errors="replace"), secrets).splitlines()[-_LOG_LINES:]
    return [f"{heading} {f'The end of {log}:' if lines else f'{log} is empty.'}", *(f"  {line}" for line in lines)]
