from dataclasses import replace
from pathlib import Path

from checkpoints.journal.entry import Entry
from checkpoints.run_folder import RunFolder
from flows.terminal import say, scores, table
from grpo.algorithm.metrics import by_set
from grpo.algorithm.rollouts import Group
from grpo.errors import BadInput, some_of


def main(run: Path, step: int | None, groups: int, evaluation: bool, data_set: str | None) -> None:
    folder = RunFolder(run)
    evaluation = not folder.require_record().recipe.steps or evaluation
    step, count, chosen = chosen_groups(folder, step, groups, evaluation, data_set)
    say(f"Step {step}: {len(chosen)} of {count} prompts")
    for group in chosen:
        rows = [*([("Set", group.set)] if group.set else []), ("Prompt", group.prompt)]
        rows += [] if group.answer is None else [("Reference", group.answer)]
        if group.images:
            file = (folder.evaluations if evaluation else folder.rollouts).path(step)
            rows.append(("Images", f"{len(group.images)}, in the column `images` of {file}"))
        for c in group.completions:
            total, _, parts = scores(c.score).partition(" (")
            total = total if c.score.parts or c.score.total is not None else "Reply"
            rows.append(
                (total, c.transcript + (" [cut off]" if c.truncated else "") + (f"\n({parts}" if parts else ""))
            )
        say("", *table(rows))


def chosen_groups(
    folder: RunFolder, step: int | None, most: int | None, evaluation: bool, data_set: str | None
) -> tuple[int, int, list[Group]]:
    """The step, how many groups it has in that set, and the first of those."""
    if most is not None and most < 1:
        raise BadInput("--groups must be at least 1.")
    journal = folder.evaluations if evaluation else folder.rollouts
    steps = journal.steps()
    step = max(steps, default=0) if step is None else step
    if (entry := journal.entry(step)) is None:
        held = f"steps {steps[0]} to {steps[-1]}" if steps else "nothing yet"
        raise BadInput(f"{journal.folder} has no step {step}. It holds {held}.")
    own = {summary.id: summary for summaries in by_set(entry.summaries).values() for summary in summaries}
    entry = replace(
        entry, groups=[group._replace(summary=own.get(group.summary.id, group.summary)) for group in entry.groups]
    )
    entry = _of_set(entry, data_set, step) if data_set else entry
    return step, len(entry.groups), journal.read_groups(entry.from_each_set(most or len(entry.groups)))


def _of_set(entry: Entry, name: str, step: int) -> Entry:
    if own := [group for group in entry.groups if group.summary.set == name]:
        return replace(entry, groups=own)
    sets = some_of(sorted({summary.set for summary in entry.summaries if summary.set}), 20)
    raise BadInput(
        f"Step {step} has no prompt of a set `{name}`. " + (f"It has {sets}." if sets else "Its data has no sets.")
    )
