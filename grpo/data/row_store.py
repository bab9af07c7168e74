"""Rows in a temporary file, to be read by position. Millions of them then take 8 bytes of memory each."""

import os
import pickle
import tempfile
from array import array
from typing import IO, Any

from grpo.errors import StorageFailed


class RowStore:
    def __init__(self) -> None:
        # The file has no name, so not even a SIGKILL leaves it behind. A subprocess opens it through /proc.
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        self._ends = array("q", [0])

    def append(self, record: Any) -> None:
        try:
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(record)))
        except OSError as error:
            raise _no_room(error) from None

    def finish(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from None

    def __getitem__(self, position: int) -> Any:
        start, end = self._ends[position], self._ends[position + 1]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def __getstate__(self) -> tuple[str, "array[int]"]:
        return self._path, self._ends

    def __setstate__(self, state: tuple[str, "array[int]"]) -> None:
        self._path, self._ends = state
        self._file = open(self._path, "rb")  # noqa: SIM115, PTH123

    def __del__(self) -> None:
        self._file.close()


def _no_room(error: OSError) -> StorageFailed:
    return StorageFailed(f"The data's rows cannot be kept in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR.")
