"""What a run shows in the Prefect UI: progress, a reward curve, samples and a link to the model."""

import base64
import json
import re
import shlex
from collections.abc import Iterator, Sequence

from checkpoints.base_model import as_code
from checkpoints.history import breaks_in, evaluations_of
from checkpoints.report.charts import reward_chart
from checkpoints.report.samples import Sample, SetViews, shortened
from checkpoints.run_folder import Publication
from grpo.algorithm.results_table import results_table
from tasks.run import Run
from tasks.server_link import Artifact

_SAMPLES = 8
_CHARACTERS, _CHARACTERS_OF_A_SAMPLE = 600, 6000
_SPACE = "\N{NO-BREAK SPACE}"


def artifacts_of(run: Run) -> Iterator[Artifact]:
    step, steps = run.log.record.step, run.recipe.steps
    yield progress_of(run)
    evaluations = evaluations_of(run.folder, run.log.metrics)
    if curve := reward_chart(run.log.metrics, evaluations, breaks_in(run.folder, evaluations), 640, 320):
        image = base64.b64encode(curve.encode()).decode()
        yield Artifact("image", f"data:image/svg+xml;base64,{image}", "Reward by step")
    if len(run.log.record.placement) > 2 or not run.recipe.cluster.is_local:
        ranks = [
            {key: as_text(value) if isinstance(value, str) else value for key, value in rank}
            for rank in run.log.record.placement
        ]
        yield Artifact("table", json.dumps(ranks), "Placement")
    if evaluations and (evaluations[-1].is_detailed or not steps):
        heading, *results = results_table(evaluations[-1])
        rows = [dict(zip(heading, map(as_text, row), strict=True)) for row in results]
        yield Artifact("table", json.dumps(rows), f"Evaluation of step {evaluations[-1].step}")
    journal = run.folder.rollouts if steps else run.folder.evaluations
    if entry := journal.entry(step):
        views = SetViews(run.folder, run.recipe, "train" if steps else "eval").at(step)
        groups = entry.from_each_set(_SAMPLES)
        samples = (_in_markdown(Sample.of(group, 0, views)) for group in journal.read_groups(groups))
        more = f"To read all of them, run {as_code(f'grpoflow view {shlex.quote(str(run.folder.path))}')}"
        yield Artifact("markdown", "\n\n".join([more, *samples]), f"Samples of step {step}")


def progress_of(run: Run, ending: str = "") -> Artifact:
    """`ending` is how the run has stopped short, if it has."""
    step, steps = run.log.record.step, run.recipe.steps
    share = step / steps if steps else len(run.log.metrics)
    stop = f", {ending} in {run.log.place}" if ending else ""
    return Artifact("progress", 100.0 * share, f"Step {step} of {steps}{stop}")


def _in_markdown(sample: Sample) -> str:
    group, completion, total = sample.group, sample.completion, sample.completion.score.total
    texts = {
        "System prompt": sample.system_prompt,
        "Prompt": group.prompt,
        "Completion" + ", cut off" * completion.truncated: completion.transcript,
        "Reference answer": group.answer,
    }
    title = f"Prompt {group.problem_index}" + (f" ({group.set})" if group.set else "")
    title += "" if total is None else f": reward {total:.4g}"
    parts = [f"---\n\n### {as_text(title)}", "\n".join(f"- {as_text(reason)}" for reason in sample.reasons)]
    return "\n\n".join(parts + [f"**{name}**\n\n{_quoted(text)}" for name, text in texts.items() if text is not None])


def _quoted(text: str) -> str:
    """As a paragraph, which the UI wraps, with its line breaks and its indentation."""
    lines = shortened(text, _CHARACTERS_OF_A_SAMPLE).expandtabs(4).splitlines() or [""]
    indented = (_SPACE * (len(line) - len(line.lstrip())) + _breakable(line.strip()) or _SPACE for line in lines)
    return "  \n".join(f"> {line}" for line in indented)


def _breakable(line: str) -> str:
    """The UI does not break a long word by itself, and would hide its end."""
    return "<wbr>".join(map(_escaped, re.findall(r".*?\S{40}(?=\S)|.+", line)))


def links_to(publications: Sequence[Publication]) -> Artifact:
    """A browser does not follow a link from the UI to a folder, so that is given as its path."""
    lines = (
        (f"Step {one.step}: " if one.step else "")
        + (f"[{as_code(one.to)}]({one.url})" if one.to.startswith("hf://") else as_code(one.to))
        for one in publications
    )
    remarks = (as_text(remark) for one in publications for remark in one.remarks)
    return Artifact("markdown", "\n\n".join([*lines, *dict.fromkeys(remarks)]), "The published model")


def as_text(text: str) -> str:
    """On one line, and not too long for a table."""
    return _escaped(" ".join((text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…").split()))


def _escaped(text: str) -> str:
    """The UI reads Markdown and HTML in artifacts. Behind a backslash, punctuation is only shown."""
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", text)
