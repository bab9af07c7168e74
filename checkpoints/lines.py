"""A JSONL file that grows by whole lines, such as metrics.jsonl."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from checkpoints.files import write_whole, writing_to
from grpo.errors import Damaged

Line = dict[str, Any]


class JsonLines:
    def __init__(self, path: Path, flaw_in: Callable[[Line], str | None] = lambda _: None) -> None:
        self.path, self._flaw_in = path, flaw_in

    def read(self) -> list[Line]:
        return self.read_from(0)[0] if self.path.exists() else []

    def read_from(self, position: int) -> tuple[list[Line], int]:
        """With the position after them. A last line without its newline is left out: a writer is at it, or died."""
        lines = []
        with self.path.open("rb") as stream:
            stream.seek(position)
            for number, text in enumerate(stream, 1):
                if text.endswith(b"\n"):
                    position += len(text)
                    lines += [self._parsed(text, number)] if text.strip() else []
        return lines, position

    def append(self, *lines: Line) -> None:
        if self.path.exists() and self.path.stat().st_nlink > 1:  # Shared with a copy of the run, as by `cp -al`.
            self.replace(self.read())
        with writing_to(self.path), self.path.open("a+b") as stream:
            size = stream.tell()
            if size and os.pread(stream.fileno(), 1, size - 1) != b"\n":
                stream.truncate(self.path.read_bytes().rfind(b"\n") + 1)
            stream.write("".join(map(_encoded, lines)).encode())
            stream.flush()
            os.fsync(stream.fileno())

    def replace(self, lines: list[Line]) -> None:
        write_whole(self.path, "".join(map(_encoded, lines)))

    def _parsed(self, text: bytes, number: int) -> Line:
        try:
            line: Line = json.loads(text)
            flaw = self._flaw_in(line) if isinstance(line, dict) else "is no JSON object"
        except (ValueError, RecursionError):
            flaw = "is not JSON"
        if flaw:
            raise Damaged(f"{self.path}, line {number} {flaw}. Mend or delete that line.")
        return with_shared_keys(line)


def with_shared_keys(line: Line) -> Line:
    """A long run keeps thousands of lines in memory, and their keys would take most of it."""
    return {sys.intern(key): value for key, value in line.items()}


def _encoded(line: Line) -> str:
    return json.dumps(line, default=str) + "\n"
