import os
from pathlib import Path

from checkpoints.cleaning import size_of
from checkpoints.history import evaluations_of
from checkpoints.run_folder import RunFolder
from flows.comparison import compare
from flows.terminal import columns, say, table
from grpo.algorithm.evaluations import (
    comparable,
    progress_in_words,
)
from grpo.algorithm.results_table import results_table
from grpo.config.recipe_files import read_yaml
from grpo.config.redaction import scrubbed, secrets_in
from grpo.units import size

_LOG_LINES = 20
_LOG_BYTES = 8000
_PRINTED_LINES = 3
_WORKERS = 12


def main(runs: list[Path]) -> None:
    folders = [RunFolder(run) for run in runs]
    say(*(_describe(folders[0]) if len(folders) == 1 else compare(folders)))


def _describe(folder: RunFolder) -> list[str]:
    record, metrics, events = folder.require_record(), folder.metrics.read(), folder.events.read()
    has_vanished = folder.has_vanished(record)
    state = "stopped: its process is gone, and the same command resumes it" if has_vanished else record.state
    progress = next(
        (f"{text} at step {line['step']}" for line in reversed(metrics) if (text := progress_in_words(line))), ""
    )
    evaluations = comparable(everything := evaluations_of(folder, metrics))
    shown = ", ".join(one.result_at_step for one in evaluations[:1] + evaluations[1:][-3:])
    others = len(everything) - len(evaluations)
    faults, warnings = ([event for event in events if event["event"] == kind] for kind in ("fault", "warning"))
    workers = [] if has_vanished else record.workers
    rows = [
        ("State", state),
        ("Step", f"{record.step} of {record.recipe.steps}"),
        ("Reward", progress.removeprefix("reward ")) if progress.startswith("reward ") else ("Training", progress),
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
        ("Rewards print", _printed_by_rewards(folder)),
        ("Size", size(size_of(folder.path))),
        ("Report", str(folder.report) if folder.report.exists() else ""),
        ("Cause", (record.cause or "").rstrip()),
    ]
    return [*table([row for row in rows if row[1]]), *results_lines(folder), *failed_worker_lines(folder)]


def results_lines(folder: RunFolder) -> list[str]:
    """The latest evaluation by set, if there is more to it than one mean."""
    recipe = folder.require_record().recipe
    for last in evaluations_of(folder)[-1:]:
        if last.is_detailed or not recipe.steps:
            what = f"step {last.step}" if recipe.steps else recipe.model.name
            return [f"Evaluation of {what}, with standard errors over prompts:", *columns(results_table(last))]
    return []


def _printed_by_rewards(folder: RunFolder) -> str:
    """The scorers' logs that are not empty, with the end of the latest."""
    logs = sorted((log for log in folder.logs.glob("scorer-*.log") if log.stat().st_size), key=os.path.getmtime)
    if not logs:
        return ""
    others = f", and {len(logs) - 1} more like it" * (len(logs) > 1)
    return "\n".join(
        [f"{logs[-1]}{others}", *(f"  {line[:200]}" for line in _end_of(logs[-1], folder)[-_PRINTED_LINES:])]
    )


def failed_worker_lines(folder: RunFolder) -> list[str]:
    record = folder.read_record()
    if not (record and (worker := record.failed_worker)):
        return []
    log = folder.path / worker.log
    heading = f"The first worker to fail was {worker.role} {worker.rank} on {worker.host}, pid {worker.pid}."
    if not os.access(log, os.R_OK):
        return [heading]
    lines = _end_of(log, folder)[-_LOG_LINES:]
    return [f"{heading} {f'The end of {log}:' if lines else f'{log} is empty.'}", *(f"  {line}" for line in lines)]


def _end_of(log: Path, folder: RunFolder) -> list[str]:
    if not os.access(log, os.R_OK):
        return []
    secrets = secrets_in(read_yaml(folder.recipe_file)) if os.access(folder.recipe_file, os.R_OK) else ()
    with log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        return scrubbed(stream.read().decode(errors="replace"), secrets).splitlines()
