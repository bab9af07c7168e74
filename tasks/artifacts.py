"""What a run shows in the Prefect UI: progress, a reward curve, samples and a link to the model."""

import base64
import json
import re
from collections.abc import Iterator, Sequence

from checkpoints.history import breaks_in, evaluations_of
from checkpoints.report.charts import reward_chart
from checkpoints.run_folder import Publication
from grpo.algorithm.results_table import results_table
from tasks.run import Run
from tasks.server_link import Artifact

_SAMPLES = 8
_CHARACTERS = 600


def artifacts_of(run: Run) -> Iterator[Artifact]:
    step, steps = run.log.record.step, run.recipe.steps
    yield Artifact("progress", 100 * step / steps if steps else 100 * len(run.log.metrics), f"Step {step} of {steps}")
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
        samples = [
            ({"set": as_text(group.set)} if group.set else {})
            | {"prompt": as_text(group.prompt), "completion": as_text(first.transcript), "reward": first.score.total}
            for group in journal.read_groups(entry.from_each_set(_SAMPLES))
            for first in group.completions[:1]
        ]
        yield Artifact("table", json.dumps(samples), f"Samples of step {step}")


def links_to(publications: Sequence[Publication]) -> Artifact:
    links = "\n\n".join(f"[{as_text(publication.to)}]({publication.url})" for publication in publications)
    return Artifact("markdown", links, "The published model")


def as_text(text: str) -> str:
    """The UI reads Markdown and HTML in artifacts. Behind a backslash, punctuation is only shown."""
    shortened = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(shortened.split()))
