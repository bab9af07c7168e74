"""Output that is only for people to read. A full disk or a closed terminal loses it, and harms nothing else."""

import io
from typing import Any, TextIO


class _Forgiving(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def forgiving_stream(descriptor: int) -> TextIO:
    """Closing it leaves the descriptor open."""
    raw = _Forgiving(descriptor, "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), errors="backslashreplace", line_buffering=True)
