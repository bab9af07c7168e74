"""A thread for all that a run itself has to tell or ask its Prefect server, so that training never waits for that."""

import contextvars
import threading
from typing import Any, NamedTuple
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.context import FlowRunContext
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from tasks.run import Run

_POLL_SECONDS = 5
_ANSWER_SECONDS = 30


class Artifact(NamedTuple):
    type: str
    data: Any
    description: str
    """Its first word tells it from the run's other artifacts."""


class ServerLink:
    def __init__(self, run: Run) -> None:
        context = FlowRunContext.get()
        assert context and context.flow_run
        self._run, self._flow_run = run, context.flow_run
        self._unsent: dict[str, Artifact] = {}
        self._ids: dict[str, UUID] | None = None
        self._has_news, self._is_closing = threading.Event(), False
        self._answered_at, self._is_down = run.log.record.step, False
        self._outages: list[tuple[int, int]] = []
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True)
        self._thread.start()

    def show(self, artifacts: list[Artifact]) -> None:
        """Each is made once and then updated, so a long run or a retry does not pile them up."""
        for artifact in artifacts:
            self._unsent[_subject(artifact.type, artifact.description)] = artifact
        self._has_news.set()

    def close(self, seconds: float, *, is_hurried: bool = False) -> None:
        """A server that is too slow for a hurried end does not count as down."""
        self._is_closing = True
        self._has_news.set()
        self._thread.join(seconds)
        if self._is_down or (self._thread.is_alive() and not is_hurried):
            self._outages.append((self._answered_at, self._run.log.record.step))

    def report_outages(self) -> None:
        """From the flow's own thread, which alone writes the run's record."""
        while self._outages:
            first, last = self._outages.pop(0)
            self._run.log.warn(
                f"The Prefect server did not answer from step {first} to step {last}, and its UI may lack task runs "
                "and log lines of that time. Training went on, and the run folder has all of it."
            )

    def _serve(self) -> None:
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
            is_last = False
            while not is_last:
                self._has_news.wait(_POLL_SECONDS)
                self._has_news.clear()
                is_last = self._is_closing
                try:
                    with get_client({"timeout": _ANSWER_SECONDS}, sync_client=True) as client:
                        self._exchange(client)
                except Exception:
                    self._is_down, self._ids = True, None  # An artifact may have been made after all.
                    continue
                if self._is_down:
                    self._outages.append((self._answered_at, self._run.log.record.step))
                self._answered_at, self._is_down = self._run.log.record.step, False

    def _exchange(self, client: SyncPrefectClient) -> None:
        state = client.read_flow_run(self._flow_run.id).state
        # A deployment's run gets a signal from its worker instead.
        if state and (state.is_cancelling() or state.is_cancelled()) and not self._flow_run.deployment_id:
            self._run.cancellation.set()
        if self._ids is None:
            ours = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[self._flow_run.id]))
            found = client.read_artifacts(artifact_filter=ours)
            self._ids = {_subject(one.type, one.description): one.id for one in found}
        for subject in list(self._unsent):
            artifact = self._unsent.pop(subject)
            try:
                self._send(client, self._ids, artifact)
            except Exception:
                self._unsent.setdefault(subject, artifact)
                raise

    def _send(self, client: SyncPrefectClient, ids: dict[str, UUID], artifact: Artifact) -> None:
        if (subject := _subject(artifact.type, artifact.description)) in ids:
            client.update_artifact(ids[subject], ArtifactUpdate(data=artifact.data, description=artifact.description))
        else:
            ids[subject] = client.create_artifact(
                ArtifactCreate(**artifact._asdict(), flow_run_id=self._flow_run.id)
            ).id


def _subject(kind: str | None, description: str | None) -> str:
    """An update cannot change an artifact's type."""
    return f"{kind} {(description or '').partition(' ')[0]}"
