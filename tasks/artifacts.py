"""What a run shows in the Prefect UI: progress, a reward curve, samples and a link to the model."""

import base64
import json
import re
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.artifacts import create_link_artifact
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.runtime import flow_run

from checkpoints.history import breaks_in, evaluations_of
from checkpoints.report.charts import reward_chart
from checkpoints.run_folder import Publication
from tasks.run import Run

_SAMPLES = 8
_CHARACTERS = 600


class Artifacts:
    """Each is made once and then updated, so a long run or a retry does not pile them up."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ids: dict[str, UUID] | None = None

    def draw(self) -> None:
        run = self._run
        step, steps = run.log.record.step, run.recipe.steps
        self._show("progress", 100 * step / steps, f"Step {step} of {steps}")
        evaluations = evaluations_of(run.folder, run.log.metrics)
        if curve := reward_chart(run.log.metrics, evaluations, breaks_in(run.folder, evaluations), 640, 320):
            image = base64.b64encode(curve.encode()).decode()
            self._show("image", f"data:image/svg+xml;base64,{image}", "Reward by step")
        if len(run.log.record.placement) > 2 or not run.recipe.cluster.is_local:
            ranks = [
                {key: as_text(value) if isinstance(value, str) else value for key, value in rank}
                for rank in run.log.record.placement
            ]
            self._show("table", json.dumps(ranks), "Placement")
        if entry := run.folder.rollouts.entry(step):
            rows = [
                {
                    "prompt": as_text(group.prompt),
                    "completion": as_text(completion.transcript),
                    "reward": completion.score.total,
                }
                for group in run.folder.rollouts.read_groups(entry.groups[:_SAMPLES])
                for completion in group.completions[:1]
            ]
            self._show("table", json.dumps(rows), f"Samples of step {step}")

    def _show(self, kind: str, data: Any, description: str) -> None:
        with get_client(sync_client=True) as client:
            if self._ids is None:
                ours = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run.id]))
                found = client.read_artifacts(artifact_filter=ours)
                self._ids = {_subject(artifact.description): artifact.id for artifact in found}
            if (subject := _subject(description)) in self._ids:
                client.update_artifact(self._ids[subject], ArtifactUpdate(data=data, description=description))
            else:
                new = ArtifactCreate(type=kind, data=data, description=description, flow_run_id=flow_run.id)
                self._ids[subject] = client.create_artifact(new).id


def _subject(description: str | None) -> str:
    return (description or "").partition(" ")[0]


def link_to(publication: Publication) -> None:
    try:
        create_link_artifact(publication.url, link_text=as_text(publication.to), description="The published model")
    except Exception as error:
        get_run_logger().warning("The link to %s was not shown: %r", publication.to, error)


def as_text(text: str) -> str:
    """The UI reads Markdown and HTML in artifacts. Behind a backslash, punctuation is only shown."""
    shortened = text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"
    return re.sub(r"[!-/:-@\[-`{-~]", r"\\\g<0>", " ".join(shortened.split()))
