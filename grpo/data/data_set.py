"""Reads and checks every row once, and then gives problems by their position."""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from grpo.data.files import read_rows, unreadable
from grpo.data.shapes import Shape
from grpo.data.spool import Spool
from grpo.data.text import NumberedRows
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput
from grpo.problems import Problem

MAX_NESTING = 50
_CANONICAL = msgspec.json.Encoder(order="sorted", enc_hook=str)


@dataclass(frozen=True, eq=False)
class DataSet:
    fingerprint: str
    """Of the rows' content, so that a file that was moved or saved again is still the same data."""
    prompt_hashes: np.ndarray
    """Equal for prompts that differ only in letter case, or in white space around them."""
    _positions: np.ndarray
    _spool: Spool
    _names: tuple[str, ...]
    _shape: Shape

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Problem:
        file, number, row = self._spool[int(self._positions[index])]
        return self._shape.problem(f"{self._names[file]}, row {number}", row)

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    def only(self, chosen: np.ndarray) -> "DataSet":
        return replace(self, prompt_hashes=self.prompt_hashes[chosen], _positions=self._positions[chosen])


def read_data_set(files: dict[str, Path], shape: Shape) -> DataSet:
    """A name in `TOY_DATA` stands for no file."""
    return _read(tuple((name, file, _content_hash(name, file)) for name, file in files.items()), shape)


def _content_hash(name: str, file: Path) -> bytes:
    if name in TOY_DATA:
        return b""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError as error:
        raise unreadable(name, error) from None


@functools.lru_cache(maxsize=2)  # The command line reads the data before it starts the flow, and then the flow does.
def _read(files: tuple[tuple[str, Path, bytes], ...], shape: Shape) -> DataSet:
    spool, digest, hashes = Spool(), hashlib.sha256(), bytearray()
    for at, (name, file, _) in enumerate(files):
        for number, row in _rows(name, file, shape):
            try:
                content = _CANONICAL.encode(row)
                if content.count(b"{") + content.count(b"[") > MAX_NESTING:
                    _check_nesting(row, 0)
                hashes += hashlib.blake2s(shape.question(row).strip().lower().encode(), digest_size=8).digest()
            except UnicodeEncodeError:
                raise BadInput(f"{name}, row {number}: it holds half of a surrogate pair.") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{name}, row {number}: {error}") from None
            digest.update(content)
            spool.append((at, number, row))
    spool.finish()
    names = tuple(name for name, _, _ in files)
    if not hashes:
        raise BadInput(f"{names[0]} has no rows.")
    positions = np.arange(len(hashes) // 8, dtype=np.int32)
    return DataSet(digest.hexdigest(), np.frombuffer(hashes, "<u8"), positions, spool, names, shape)


def _rows(name: str, file: Path, shape: Shape) -> NumberedRows:
    return enumerate(TOY_DATA[name](), 1) if name in TOY_DATA else read_rows(name, file, shape.headings)


def _check_nesting(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)
