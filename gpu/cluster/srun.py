"""The `srun` that holds Ray's nodes, and what it said about why it ended."""

import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

# How a node begins the line that says why it gives up.
NODE_FAILURE = "grpoflow: "
# The first that occurs is the cause. After it, srun also reports each task that it ends.
_CAUSES = (NODE_FAILURE, "env: ", "srun: error: ", "srun: fatal: ")
_OUTPUT_SECONDS = 5


class Srun:
    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._first_lines: dict[str, str] = {}
        self._reader = threading.Thread(target=self._relay_output, daemon=True)
        self._reader.start()

    def failure(self) -> str | None:
        """None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        self._reader.join(_OUTPUT_SECONDS)
        cause = next((self._first_lines[start] for start in _CAUSES if start in self._first_lines), None)
        detail = f": {cause.removeprefix(NODE_FAILURE).rstrip('.')}" if cause else ""
        return f"srun has ended with status {status}{detail}."

    def _relay_output(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                for start in filter(line.startswith, _CAUSES):
                    self._first_lines.setdefault(start, line.strip())
                with suppress(OSError):  # With the log's disk full, srun must still be able to write.
                    print(line, end="", flush=True)
