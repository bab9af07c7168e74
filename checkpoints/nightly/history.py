"""A suite's folder: a folder a night, and in it a folder and a result for each case."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from checkpoints.files import folder_lock, holding, write_whole
from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder
from checkpoints.versions import FORMAT, require_known_format
from grpo.config.gates import NIGHTS_A_LEVEL
from grpo.errors import BadInput, Damaged

Verdict = Literal["passed", "regressed", "crashed", "out of time", "never scheduled"]


class Result(BaseModel):
    format: int = FORMAT
    night: str
    case: str
    attempt: int
    verdict: Verdict
    findings: list[str]
    """Why it did not pass, or what is worth knowing although it did."""
    earlier_verdicts: list[Verdict] = []
    """Of the night's attempts before this one."""
    recoveries: int = 0
    seconds: float
    values: dict[str, float | None] = {}
    """By the gates' labels."""
    weights: str | None = None
    """A hash, if the case compares them."""
    facts: dict[str, dict[str, str]]
    """All that may explain a difference between two nights, by kind."""
    last_good: str | None = None
    failing_since: str | None = None
    changes: list[str] = []
    reproduce: str


class Night:
    def __init__(self, path: Path) -> None:
        self.path, self.name, self.is_real = path, path.name, not path.name.startswith("trial-")

    def result(self, case: str) -> Result | None:
        file = self.path / case / "result.json"
        if not file.exists():
            return None
        try:
            fields = json.loads(file.read_bytes())
            require_known_format(fields["format"], file)
            return Result.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{file} cannot be read, so mend or delete it: {error}") from None

    def record(self, result: Result) -> None:
        write_whole(self.path / result.case / "result.json", result.model_dump_json(indent=1) + "\n")

    def run(self, case: str, attempt: int) -> RunFolder:
        return RunFolder(self.path / case / f"attempt-{attempt}")

    def next_attempt(self, case: str) -> int:
        return 1 + max((int(path.name.rpartition("-")[2]) for path in self.path.glob(f"{case}/attempt-*")), default=0)


class History:
    def __init__(self, path: Path) -> None:
        self.path = path

    def nights(self) -> list[Night]:
        return [Night(path) for path in sorted(self.path.glob("????-??-??T??????-*")) if path.is_dir()]

    def night_of(self, run_id: str) -> Night:
        """A retry keeps its flow run's id, and so finds its night again."""
        suffix = f"-{run_id[-12:]}"
        known = next((night for night in self.nights() if night.name.endswith(suffix)), None)
        return known or Night(self.path / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S}{suffix}")

    def trial(self) -> Night:
        """It comes after all nights, and is not one of them."""
        return Night(self.path / f"trial-{datetime.now(UTC):%Y-%m-%dT%H%M%S}")

    def before(self, night: Night, case: str, warn: Callable[[BadInput], object] = lambda _: None) -> list[Result]:
        """Oldest first. A damaged result must not cost every later night its verdict, so it is passed over."""
        results = []
        for other in (other for other in self.nights() if other.name < night.name):
            try:
                results.append(other.result(case))
            except BadInput as damage:
                warn(damage)
        return [result for result in results if result]

    def metrics_of(self, results: list[Result]) -> list[list[Line]]:
        """Of the first and the latest of them. A gate that is added later then has a past too."""
        found = []
        for result in [*results[:NIGHTS_A_LEVEL], *results[NIGHTS_A_LEVEL:][-NIGHTS_A_LEVEL:]]:
            with suppress(Damaged):
                found.append(Night(self.path / result.night).run(result.case, result.attempt).metrics.read())
        return found

    def is_in_use(self) -> bool:
        return folder_lock(self.path).is_taken()

    def locked(self) -> AbstractContextManager[None]:
        return holding(self.path, BadInput(f"Another night of this suite is still running in {self.path}."))
