"""A run folder, to read."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpoflow.errors import BadInput

if TYPE_CHECKING:
    import pyarrow as pa


class Run:
    """Each property reads the folder anew, so it also follows a run that is under way."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
        self._record()

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.state} at step {self.step}>"

    @property
    def state(self) -> str:
        """`running`, `completed`, `paused`, `failed` or `cancelled`."""
        return str(self._record()["state"])

    @property
    def step(self) -> int:
        """How many steps are applied."""
        return int(self._record()["step"])

    @property
    def model(self) -> Path | None:
        """The published model, if there is one yet."""
        return self.path / "model" if (self.path / "model").is_dir() else None

    @property
    def metrics(self) -> "pa.Table":
        """A row for each step. A metric that a step lacks is null there."""
        import pyarrow as pa

        file = self.path / "metrics.jsonl"
        *whole, _being_written = (file.read_bytes() if file.exists() else b"").split(b"\n")
        try:
            lines = [json.loads(line) for line in whole if line.strip()]
            keys = {key: None for line in lines for key in line}
            return pa.table({key: [line.get(key) for line in lines] for key in keys})
        except (ValueError, TypeError, AttributeError) as error:
            raise BadInput(f"{file} has a line that is not as grpoflow wrote it: {error}") from None

    def samples(self, step: int | None = None, *, evaluation: bool = False) -> "pa.Table":
        """A row for each completion of that step's rollouts, or of its evaluation. By default, of the latest."""
        import pyarrow.parquet as pq

        evaluation = evaluation or not self._record()["recipe"]["steps"]
        folder = self.path / ("evaluations" if evaluation else "rollouts")
        files = {int(file.stem[5:]): file for file in sorted(folder.glob("step-*.parquet"))}
        if (step := max(files, default=0) if step is None else step) not in files:
            held = f"steps {min(files)} to {max(files)}" if files else "no finished step yet"
            raise BadInput(f"{folder} has no step {step}. It holds {held}.")
        return pq.read_table(files[step], page_checksum_verification=True)

    def _record(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / "run.json").read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            raise BadInput(f"{self.path} is no run folder: it has no run.json.") from None
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"{self.path / 'run.json'} cannot be read: {error}") from None


def open(path: str | os.PathLike[str]) -> Run:
    return Run(path)
