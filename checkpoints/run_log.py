"""The record of an open run: run.json, metrics.jsonl and events.jsonl. Only the flow's tasks write to it."""

from collections.abc import Callable
from typing import Any

from checkpoints.lines import Line, with_shared_keys
from checkpoints.run_folder import RankPlacement, RunFolder, RunRecord, WorkerRecord
from grpo.clock import awake
from grpo.config.recipe import Recipe
from grpo.config.redaction import scrubbed
from grpo.errors import TimeLimit
from grpo.units import duration


class RunLog:
    def __init__(self, folder: RunFolder, record: RunRecord, recipe: Recipe) -> None:
        self._folder, self.record, self._recipe = folder, record, recipe
        self.metrics = folder.metrics.read()
        self.stage = "open"
        self.step: int | None = None
        self.first_failed_worker: WorkerRecord | None = None
        """In the stage under way. Those that fail after it often do so only because it did."""
        self.on_warning: Callable[[str], object] = print
        self.on_news: Callable[[str], object] = print
        self._measured: Line = {}
        self._faulted_at: float | None = None
        self._step_began, self._warned = awake(), set[str]()

    @property
    def place(self) -> str:
        """The stage and the step that the run is at, in words."""
        return f"`{self.stage}`" + ("" if self.step is None else f" at step {self.step}")

    def begin_stage(self, stage: str, step: int | None) -> None:
        self.stage, self.step, self.first_failed_worker = stage, step, None
        self._faulted_at = None

    def end_stage(self) -> None:
        """Notes what the stage's faults have cost: the waits, the new workers, and the work that was done again."""
        if self._faulted_at is not None:
            seconds, self._faulted_at = awake() - self._faulted_at, None
            message = f"`{self.stage}` has finished {duration(seconds)} after its first fault."
            self.note("recovered", message, stage=self.stage, step=self.step, seconds=round(seconds, 1))

    def update(self, **fields: Any) -> None:
        record = self.record.model_copy(update=fields)
        self._folder.write_record(record)
        self.record = record

    def note(self, event: str, message: str, **details: Any) -> None:
        self._folder.note(event, scrubbed(message, self._recipe.secrets), **details)

    def note_fault(self, fault: Exception) -> None:
        """Once, although a worker's death fails all its calls."""
        if not isinstance(fault, TimeLimit):
            self._faulted_at = self._faulted_at or awake()
        if not getattr(fault, "is_noted", False):
            vars(fault)["is_noted"] = True
            event = "time limit" if isinstance(fault, TimeLimit) else "fault"
            self.note(event, str(fault).partition("\n")[0], stage=self.stage, step=self.step)

    def tell(self, event: str, message: str, **details: Any) -> None:
        """An event that also gets a line in the run's log."""
        self.note(event, message, **details)
        self.on_news(message)

    def warn(self, message: str) -> None:
        """It shows in the Prefect UI, the terminal, `grpoflow status` and the report."""
        self.note("warning", message, step=self.step)
        self.on_warning(scrubbed(message, self._recipe.secrets))

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message)

    def ranks_placed(self, ranks: list[RankPlacement], warnings: list[str]) -> None:
        if ranks != self.record.placement:
            self.update(placement=ranks)
            for warning in warnings:
                self.warn(warning)

    def workers_started(self, workers: list[WorkerRecord], hardware: str | None) -> None:
        self.update(workers=workers, hardware=hardware or self.record.hardware)

    def worker_failed(self, worker: WorkerRecord) -> None:
        self.first_failed_worker = self.first_failed_worker or worker

    def measure(self, metrics: Line) -> None:
        """Adds to the line of the step under way."""
        self._measured |= metrics

    def add_seconds(self, stage: str, seconds: float) -> None:
        """Adds them to those that `train` has recorded for the stage."""
        self.measure({f"time/{stage}": self.record.step_metrics.get(f"time/{stage}", 0) + seconds})

    def start_timing_step(self) -> None:
        self._step_began = awake()

    def finish_step(self, step: int) -> bool:
        """Writes the step's line of metrics, and returns whether it is new."""
        line, is_new = self.metrics_of(step), not self.metrics or self.metrics[-1]["step"] < step
        if is_new:
            if step:
                elapsed = awake() - self._step_began - line.get("time/evaluate", 0)
                # After a resume, some of the stages ran in the process before.
                # With staleness, a step's groups may have been generated during the steps before.
                in_turn = (
                    "score",
                    "teach",
                    "train",
                    "refit",
                    *([] if self._recipe.rollout.staleness else ["generate"]),
                )
                line["time/step"] = max(elapsed, sum(line.get(f"time/{stage}", 0) for stage in in_turn))
                line["time/tokens_per_second"] = line.get("tokens", 0) / line["time/step"]
            if self.metrics and not self._folder.metrics.path.exists():
                self._folder.metrics.replace(self.metrics)
            self._folder.metrics.append(line)
            self.metrics.append(with_shared_keys(line))
        elif self._measured.keys() - line.keys():  # `steps` was lowered to it, and the last step is evaluated.
            added = {key: value for key, value in self._measured.items() if key not in line}
            self.replace_metrics([*self.metrics[:-1], line | added])
        self._measured = {}
        self.start_timing_step()
        return is_new

    def metrics_of(self, step: int) -> Line:
        finished = next((line for line in reversed(self.metrics) if line["step"] == step), None)
        return finished or {"step": step} | self.record.step_metrics | self._measured

    def fill_in(self, step: int, metrics: Line) -> None:
        """Adds what the step's line lacks, if it has one."""
        for at in (at for at, line in enumerate(self.metrics) if line["step"] == step and metrics.keys() - line.keys()):
            self.replace_metrics([*self.metrics[:at], metrics | self.metrics[at], *self.metrics[at + 1 :]])

    def replace_metrics(self, lines: list[Line]) -> None:
        self._folder.metrics.replace(lines)
        self.metrics = lines
