"""Signs of life. A process touches a file, and the flow watches it: that works while the process is busy in a call."""

import time
from contextlib import suppress
from pathlib import Path

BEAT_SECONDS = 0.5


def beat(file: Path) -> None:
    with suppress(OSError):  # A beat that is lost shows as silence.
        file.touch()


class PulseWatch:
    def __init__(self, file: Path) -> None:
        self._file, self._seen, self._looked, self._silence = file, 0, time.monotonic(), 0.0

    def silence(self) -> float:
        """Seconds that the file was watched without a change. Time in which nobody looked does not count."""
        now = time.monotonic()
        self._silence += min(now - self._looked, 2 * BEAT_SECONDS)
        self._looked = now
        with suppress(FileNotFoundError):
            changed = self._file.stat().st_mtime_ns
            if changed != self._seen:
                self._seen, self._silence = changed, 0.0
        return self._silence
