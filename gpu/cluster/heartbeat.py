"""Signs of life. The driver touches a file for itself and for each worker that answers, and the flow watches them."""

import time
from contextlib import suppress
from pathlib import Path

BEAT_SECONDS = 0.5
DRIVER = "driver"


def heartbeat_file(scratch: Path, name: str) -> Path:
    return scratch / f"{name}.heartbeat"


def beat(file: Path) -> None:
    with suppress(OSError):  # A beat that is lost shows as silence.
        file.touch()


class HeartbeatWatch:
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
