"""Mends a run folder whose files are not all of one moment: a copy of a live run, or one that has lost its metrics."""

from contextlib import suppress

from checkpoints.journal.entry import Entry
from checkpoints.journal.journal import Journal
from checkpoints.line_shapes import flaw_in_metrics
from checkpoints.lines import JsonLines, Line
from checkpoints.store import METRICS, read_manifest
from grpo.algorithm.evaluation_metrics import evaluation_metrics
from grpo.algorithm.evaluations import conditions
from grpo.algorithm.metrics import rollout_metrics
from grpo.errors import Damaged
from tasks.run import Run


def catch_up_with(run: Run, checkpoint: int) -> None:
    """If run.json is older than that checkpoint."""
    if checkpoint > run.log.record.step:
        run.log.update(step=checkpoint, step_metrics=read_manifest(run.folder.checkpoints.path(checkpoint)).metrics)


def rebuild_metrics(run: Run) -> None:
    """From the checkpoints and the journal. The replay then adds what the trainer measures."""
    log, known = run.log, {line["step"]: line for line in run.log.metrics}
    # The loop itself finishes the line of the latest step.
    last = log.record.step - (log.record.state != "completed")
    if not (missing := [step for step in range(1 - run.schedule.evaluates_at(0), last + 1) if step not in known]):
        return
    stored = _stored_in_checkpoints(run)
    rebuilt = {step: line for step in missing if (line := _from_the_journal(run, step) | stored.get(step, {}))}
    if rebuilt:
        log.replace_metrics([{"step": step} | line for step, line in sorted((known | rebuilt).items())])
        message = f"metrics.jsonl lacked {len(rebuilt):,} step(s), which were rebuilt."
        log.note(
            "rebuilt", message + " Those since the last checkpoint have no timings." * bool(rebuilt.keys() - stored)
        )


def _stored_in_checkpoints(run: Run) -> dict[int, Line]:
    store, lines = run.folder.checkpoints, dict[int, Line]()
    for step in store.steps():
        with suppress(Damaged):
            lines[step] = read_manifest(store.path(step)).metrics
            lines |= {line["step"]: line for line in JsonLines(store.path(step) / METRICS, flaw_in_metrics).read()}
    return lines


def _from_the_journal(run: Run, step: int) -> Line:
    line: Line = {"skipped": True} if step in run.recipe.skip_steps else {}
    if entry := _scored_entry(run.folder.rollouts, step):
        line |= rollout_metrics(entry.summaries, are_given=run.recipe.algorithm.is_supervised)
    # Which settings an evaluation had is known only if they were always the same.
    if run.log.record.evaluation_series == [conditions(run.recipe, run.inputs.fingerprints)] and (
        entry := _scored_entry(run.folder.evaluations, step)
    ):
        line |= evaluation_metrics(entry.summaries, 0, run.inputs.data.trained_on, run.recipe)
    return line


def _scored_entry(journal: Journal, step: int) -> Entry | None:
    with suppress(Damaged):
        if (entry := journal.entry(step)) and entry.stamp.scored == len(entry.groups):
            return entry
    return None
