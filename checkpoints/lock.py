"""A lock on a file, which the kernel gives up when its holder dies."""

import errno
import fcntl
import os
import time
from pathlib import Path
from typing import IO, Self

# `grpoflow status` holds a lock for an instant, to see whether anyone else does.
_PATIENCE_SECONDS = 1.0


class Lock:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._stream: IO[bytes] | None = None

    def is_taken(self) -> bool:
        try:
            with self.file.open("rb") as stream:
                return not _try_lock(stream, fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_lost(self) -> bool:
        """Whether this process holds it, and its path now leads to another file or to none."""
        try:
            return self._stream is not None and not os.path.samestat(os.fstat(self._stream.fileno()), self.file.stat())
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def __enter__(self) -> Self:
        """Raises `BlockingIOError` if another process holds it."""
        stream, deadline = self.file.open("ab"), time.monotonic() + _PATIENCE_SECONDS
        while not _try_lock(stream, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                stream.close()
                raise BlockingIOError(self.file)
            time.sleep(0.05)
        self._stream = stream
        return self

    def __exit__(self, *_: object) -> None:
        assert self._stream
        self._stream.close()
        self._stream = None


def _try_lock(stream: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
