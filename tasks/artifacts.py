"""What a run shows in the Prefect UI: progress, a reward curve, samples and a link to the model."""

import base64
import json
import re
from collections.abc import Iterator, Sequence

from checkpoints.history import breaks_in, evaluations_of
from checkpoints.report.charts import reward_chart
from checkpoints.run_folder import Publication
from tasks.run import Run
from tasks.server_link import Artifact

_SAMPLES = 8
_CHARACTERS = 600


def artifacts_of(run: Run) -> Iterator[Artifact]:
    step, steps = run.log.record.step, run.recipe.steps
    yield Artifact("progress", 100 * step / steps, f"Step {step} of {steps}")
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
    if entry := run.folder.rollouts.entry(step):
        rows = [
            {"prompt": as_text(group.prompt), "completion": as_text(first.transcript), "reward": first.score.total}
            for group in run.folder.rollouts.read_groups(entry.groups[:_SAMPLES])
            for first in group.completions[:1]
        ]
        yield Artifact("table", json.dumps(rows), f"Samples of step {step}")


def links_to(publications: Sequence[Publication]) -> Artifact:
    links = "\n\n".join(f"[{as_text(publication.to)}]({publication.url})" for publication in publications)
    return Artifact("markdown", links, "The published model")


def as_text(text: str) -> str:
    """The UI reads Markdown and HTML in artifacts. Behind a backslash, punctuation is only shown."""
    shortened = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(shortened.split()))
