from pathlib import Path

from checkpoints.run_folder import RunFolder
from flows.terminal import say, scores, table
from grpo.errors import BadInput


def main(run: Path, step: int | None, groups: int, evaluation: bool) -> None:
    folder = RunFolder(run)
    folder.require_record()
    if groups < 1:
        raise BadInput("--groups must be at least 1.")
    journal = folder.evaluations if evaluation else folder.rollouts
    steps = journal.steps()
    step = max(steps, default=0) if step is None else step
    entry = journal.read(step)
    if entry is None:
        held = f"steps {steps[0]} to {steps[-1]}" if steps else "nothing yet"
        raise BadInput(f"{journal.folder} has no step {step}. It holds {held}.")
    say(f"Step {step}: {min(groups, len(entry.groups))} of {len(entry.groups)} prompts")
    for group in entry.groups[:groups]:
        rows = [("Prompt", group.prompt), *([] if group.answer is None else [("Reference", group.answer)])]
        if group.images:
            rows.append(("Images", f"{len(group.images)}, in the column `images` of {journal.path(step)}"))
        for c in group.completions:
            total, _, parts = scores(c.score).partition(" (")
            rows.append(
                (total, c.transcript + (" [cut off]" if c.truncated else "") + (f"\n({parts}" if parts else ""))
            )
        say("", *table(rows))
