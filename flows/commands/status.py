from pathlib import Path

from checkpoints.run_folder import RunFolder, evaluation_rewards
from flows.terminal import say, table

_LOG_LINES = 20
_LOG_BYTES = 8000


def main(run: Path) -> None:
    folder = RunFolder(run)
    record, metrics = folder.require_record(), folder.metrics.read()
    has_vanished = record.state == "running" and not folder.is_in_use()
    state = "stopped: its process is gone, and the same command resumes it" if has_vanished else record.state
    rewards = [line for line in metrics if line.get("reward/mean") is not None]
    evaluations = list(evaluation_rewards(metrics).items())
    faults = [event for event in folder.events.read() if event["event"] == "fault"]
    rows = [
        ("State", state),
        ("Step", f"{record.step} of {record.recipe.steps}"),
        *(("Reward", f"{line['reward/mean']:.3f} at step {line['step']}") for line in rewards[-1:]),
        (
            "Held out",
            ", ".join(f"{reward:.3f} at step {step}" for step, reward in evaluations[:1] + evaluations[1:][-3:]),
        ),
        ("Checkpoints", ", ".join(map(str, folder.checkpoints.steps())) or "none"),
        *(("Faults", f"{len(faults)}, the last in `{last['stage']}`: {last['message']}") for last in faults[-1:]),
        *(("Worker", f"{w.role} {w.rank} on {w.host}, pid {w.pid}") for w in record.workers if not has_vanished),
        *(
            ("Published", place.to + (f", commit {place.commit}" if place.commit else ""))
            for place in record.publications
        ),
        ("Cause", (record.cause or "").rstrip()),
    ]
    say(*table([row for row in rows if row[1]]), *failed_worker_lines(folder))


def failed_worker_lines(folder: RunFolder) -> list[str]:
    record = folder.read_record()
    if not (record and (worker := record.failed_worker)):
        return []
    log = folder.path / worker.log
    heading = f"The first worker to fail was {worker.role} {worker.rank} on {worker.host}, pid {worker.pid}."
    if not log.exists():
        return [heading]
    with log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - _LOG_BYTES, 0))
        lines = stream.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
    return [f"{heading} {f'The end of {log}:' if lines else f'{log} is empty.'}", *(f"  {line}" for line in lines)]
