"""solved.jsonl: for `data.rest_solved`, the problems of each step whose completions all passed."""

from collections.abc import Sequence
from pathlib import Path

from checkpoints.lines import JsonLines, Line


class SolvedLog:
    """The journal has the same, but its old steps may be deleted."""

    def __init__(self, run: Path) -> None:
        self._file = JsonLines(run / "solved.jsonl", _flaw_in)

    def read(self) -> dict[int, list[int]]:
        """A step that was trained again has a later line, which counts."""
        return {line["step"]: line["problems"] for line in self._file.read()}

    def add(self, step: int, problems: Sequence[int]) -> None:
        self._file.append({"step": step, "problems": problems})

    def copy_from(self, parent: "SolvedLog", last_step: int) -> None:
        if lines := [line for line in parent._file.read() if line["step"] <= last_step]:
            self._file.replace(lines)


def _flaw_in(line: Line) -> str | None:
    numbers = [line.get("step"), *line["problems"]] if isinstance(line.get("problems"), list) else [None]
    return None if all(type(number) is int for number in numbers) else "lacks its `step` or its `problems`"
