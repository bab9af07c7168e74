"""The results folder: a line of JSON for each result as it comes, a summary, and the output of all parts."""

import json
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from checkpoints.files import write_whole

PASSED, FAILED, SKIPPED, WAITING = "pass", "fail", "skip", "wait"


class Results:
    def __init__(self, folder: Path, machine: dict):
        """`machine` goes into each new result."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.machine, self.log = folder, machine, folder / "output.log"
        self._file = folder / "results.jsonl"

    def latest(self) -> dict[str, dict]:
        lines = self._file.read_text().splitlines(keepends=True) if self._file.exists() else []
        # A line without its end is still being written, or its writer was killed.
        return {result["name"]: result for result in (json.loads(line) for line in lines if line.endswith("}\n"))}

    def status(self, name: str) -> str:
        return self.latest().get(name, {}).get("status", WAITING)

    def add(self, name, status, detail="", seconds=0.0, **measured):
        self._append([self._line(name, status, detail, seconds, measured)])

    def queue(self, names):
        self._append([self._line(name, WAITING, "", 0.0, {}) for name in names])

    def counts(self) -> str:
        counts = Counter(result["status"] for result in self.latest().values())
        return (
            f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[SKIPPED]} skipped, {counts[WAITING]} waiting."
        )

    def _line(self, name, status, detail, seconds, measured):
        result = {"name": name, "status": status, "seconds": round(seconds, 1), "detail": detail, **self.machine}
        return json.dumps(result | measured | {"time": datetime.now(UTC).isoformat(timespec="seconds")})

    def _append(self, lines):
        is_cut = self._file.exists() and self._file.read_bytes()[-1:] not in (b"", b"\n")
        with self._file.open("a") as file:
            file.write(" (cut off)\n" * is_cut + "".join(f"{line}\n" for line in lines))
        results = self.latest().values()
        cards = ", ".join(sorted({result["card"] for result in results if result["status"] != WAITING}))
        summary = [f"On {cards or self.machine['card']}: {self.counts()}", *map(describe, results), ""]
        write_whole(self.folder / "summary.txt", "\n".join(summary))


def describe(result: dict) -> str:
    return f"{result['status'].upper()} {result['seconds']:5.0f} s  {result['name']}  {result['detail']}".rstrip()
