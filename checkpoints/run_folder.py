"""The run folder's layout, its lock, and run.json."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from checkpoints.base_model import SourceModel
from checkpoints.files import folder_lock, holding, remove_scratch, set_aside, write_whole, writing_to
from checkpoints.journal.journal import Journal
from checkpoints.line_shapes import flaw_in_event, flaw_in_metrics
from checkpoints.lines import JsonLines, Line
from checkpoints.migration import StoredRecipe, migrated
from checkpoints.solved import SolvedLog
from checkpoints.store import METRICS, CheckpointStore
from checkpoints.versions import FORMAT
from grpo.config.former_defaults import FormerDefaults
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import find_recipe
from grpo.config.stored_recipe import Move, run_around
from grpo.config.user_code import digest
from grpo.errors import BadInput
from grpo.planning.memory import Fit

Role = Literal["trainer", "generator", "teacher", "scorer"]
State = Literal["running", "completed", "paused", "failed", "cancelled"]
STOPS = ("failed", "cancelled", "paused")
"""The states of a run that has stopped short. Each is also noted as an event."""


class WorkerRecord(BaseModel):
    role: Role
    rank: int
    host: str
    pid: int
    log: str
    """Relative to the run folder."""


class RankPlacement(BaseModel):
    role: str
    rank: int
    node: str
    domain: str | None
    gpu: str | None


class Publication(BaseModel):
    step: int | None
    to: str
    commit: str | None = None
    url: str
    remarks: list[str] = []
    """On where the weights were read, and what was passed over."""
    proof: str | None = None
    """What was compared, to show that it is the model that was trained."""


class RunRecord(BaseModel):
    format: int = FORMAT
    id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    """It stays when the folder is moved. A copy of the folder is another run."""
    copied_from: str | None = None
    inode: int | None = None
    """The folder's. It stays when that is renamed."""
    former_folders: list[str] = []
    """Where it was before it was moved or copied."""
    workdir: str | None = None
    """Where the run was last started, and its modules and its trackers' own settings are found."""
    state: State = "running"
    step: int = 0
    """How many steps are applied."""
    cause: str | None = None
    """Why the run stopped, with stage and step."""
    failed_worker: WorkerRecord | None = None
    """The first worker to fail in the task that stopped the run."""
    workers: list[WorkerRecord] = []
    placement: list[RankPlacement] = []
    """The latest."""
    hardware: str | None = None
    """Of the latest workers."""
    trainer_settings: dict[str, Any] = {}
    """The backend's own, as the latest trainer had them in force."""
    fit: Fit | None = None
    """The latest trainer's micro-batch, activation checkpointing and offload, whether set or chosen."""
    microbatch_limits: dict[str, int] = {}
    """By `hardware`: the tokens in a pass that the run came down to there, after it ran out of memory."""
    publications: list[Publication] = []
    may_replace: str | None = None
    """A destination that the user has let this run replace once."""
    versions: dict[str, str] = {}
    model: SourceModel
    teacher: SourceModel | None = None
    named_checkpoints: dict[str, str] = {}
    """What each `RUN/best` and `RUN/last` in the recipe stood for when the run began."""
    fingerprints: dict[str, str | None]
    """Of the data sets and the reward code."""
    data_commits: dict[str, str] = {}
    """Of the data sets on the Hub."""
    reward_commits: dict[str, str] = {}
    """Of the reward models on the Hub."""
    recipe: StoredRecipe
    former_defaults: FormerDefaults = {}
    """Those of the release that started the run, where today's differ."""
    milestones: list[int] = []
    """Checkpoints that earlier settings kept. Only the user deletes them."""
    evaluation_series: list[str] = []
    """For each `eval/series` in the metrics, the fingerprint of its rewards, data and settings."""
    step_metrics: Line = {}
    """Those of `step`, which reach metrics.jsonl only after its refit and evaluation."""

    def publications_with(self, newest: Publication) -> list[Publication]:
        return [*(other for other in self.publications if other.to != newest.to), newest]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / "run.json"
        self.recipe_file = path / "recipe.yaml"
        self.logs = path / "logs"
        self.functions = path / "functions"
        self.model = path / "model"
        self.teacher = path / "teacher"
        self.aside = path / "set-aside"
        self.solved = SolvedLog(path)
        self.report = path / "report.html"
        self.viewer = path / "viewer"
        self.metrics = JsonLines(path / METRICS, flaw_in_metrics)
        self.events = JsonLines(path / "events.jsonl", flaw_in_event)
        self.rollouts = Journal(path / "rollouts")
        self.evaluations = Journal(path / "evaluations")
        self.checkpoints = CheckpointStore(path / "checkpoints")

    def read_record(self) -> RunRecord | None:
        """As the record of this folder, even if it was written in another."""
        record = self._stored_record()
        if record is None or (old := record.recipe.output) == (here := str(self.path.resolve())):
            return record
        move, is_copy = Move(old, Path(here)), self._is_copy_of(RunFolder(Path(old)), record)
        publications = [
            known.model_copy(update={"to": to, "url": Path(to).as_uri()} if to != known.to else {})
            for known in record.publications
            if not is_copy or Path(known.to).parent == Path(old)
            for to in [move.output(known.to)]
        ]
        changes = {
            "recipe": Recipe.model_validate(move.recipe(record.recipe.model_dump())),
            "publications": publications,
            "former_folders": [*record.former_folders, old],
            "workdir": record.workdir and move.workdir(record.workdir),
        }
        of_a_copy = {"id": digest((record.id, here)), "copied_from": old, "may_replace": None}
        return record.model_copy(update=changes | (of_a_copy if is_copy else {}))

    def require_not_the_originals(self, record: RunRecord, to: str, *, replaces: bool) -> None:
        """A copy inherits `publish.to`, where the run that it was copied from may be yet to publish."""
        original = RunFolder(Path(record.copied_from))._stored_record() if record.copied_from else None
        if original and original.recipe.publish.to == to and not (replaces or record.may_replace == to):
            raise BadInput(
                f"{self.path} is a copy of the run in {record.copied_from}, which publishes to {to}. "
                "Give the copy another destination, or none with `publish.to=null`."
            )

    def _is_copy_of(self, other: "RunFolder", record: RunRecord) -> bool:
        try:
            theirs = other._stored_record()
        except (BadInput, OSError):  # Such as someone else's folder.
            return True
        if theirs and theirs.id == record.id:
            return not other.path.samefile(self.path)
        return record.inode not in (None, self.path.stat().st_ino)  # The original may have been moved too.

    def _stored_record(self) -> RunRecord | None:
        if not self.record_file.exists():
            return None
        try:
            return RunRecord.model_validate(migrated(json.loads(self.record_file.read_bytes()), self.record_file))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{self.record_file} cannot be read: {error}") from None

    def has_begun(self, record: RunRecord) -> bool:
        return bool(record.step or self.rollouts.steps() or self.evaluations.steps())

    def require_record(self) -> RunRecord:
        record = self.read_record()
        if record is None:
            raise BadInput(f"{self.path} is no run folder: it has no run.json.")
        return record

    def write_record(self, record: RunRecord) -> None:
        record = record.model_copy(update={"inode": self.path.stat().st_ino})
        write_whole(self.record_file, record.model_dump_json(indent=1) + "\n")

    def note(self, event: str, message: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self.events.append({"time": now, "event": event, "message": message, **details})

    def set_aside(self, path: Path, reason: object) -> None:
        target = set_aside(path, self.aside)
        self.note("set aside", f"{reason} Moved {path.relative_to(self.path)} to {target.relative_to(self.path)}.")

    def set_step_aside(self, journal: Journal, step: int, reason: object) -> None:
        for path in journal.paths(step):
            self.set_aside(path, reason)

    def require_usable(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"`output`: {self.path} is a file.")
        if self.path.exists() and not self.record_file.exists():
            visible = {path.name for path in self.path.iterdir() if not path.name.startswith(".")}
            if visible - {self.logs.name, self.functions.name, "lost+found"}:
                raise BadInput(f"`output`: {self.path} holds files, and is no run folder. Choose a new `output`.")

    def is_in_use(self) -> bool:
        return folder_lock(self.path).is_taken()

    def has_vanished(self, record: RunRecord) -> bool:
        return record.state == "running" and not self.is_in_use()

    def in_use_error(self) -> BadInput:
        return BadInput(f"Another process is using the run folder {self.path}. Wait for it, or choose a new `output`.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with holding(self.path, self.in_use_error()):
            with writing_to(self.logs):
                self.logs.mkdir(exist_ok=True)
            for folder in (self.path, self.rollouts.folder, self.evaluations.folder, self.checkpoints.folder):
                remove_scratch(folder)
            yield


def run_holding(path: Path) -> RunFolder | None:
    """For a run folder, one of its checkpoints, or its model."""
    path = path.resolve()
    depth = 2 if path.parent.name == "checkpoints" else path.name == "model"
    return next(
        (run for run in map(RunFolder, (path, *path.parents[depth - 1 : depth])) if run.record_file.exists()), None
    )


def home_of(recipe: str, workdir: Path) -> Path:
    """Where a recipe's modules are found. For a run's own recipe.yaml, that is where the run was last started."""
    file = find_recipe(recipe, workdir)
    record = RunFolder(file.parent).read_record() if run_around(file) else None
    return Path(record.workdir) if record and record.workdir and Path(record.workdir).is_dir() else workdir


def evaluation_rewards(metrics: list[Line]) -> dict[int, float]:
    return {line["step"]: line["eval/reward"] for line in metrics if line.get("eval/reward") is not None}
