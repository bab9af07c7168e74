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
from grpo.data.images.files import digests, require_header
from grpo.data.images.references import content_of, name_of
from grpo.data.problems import TRAIN, Problem, Row, SetId
from grpo.data.row_store import RowStore
from grpo.data.shapes import Shape
from grpo.data.text import NumberedRows
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput

MAX_NESTING = 50
_MOST_COLUMNS = 1000
_CANONICAL = msgspec.json.Encoder(order="sorted", enc_hook=str)


@dataclass(frozen=True, eq=False)
class DataSet:
    fingerprint: str
    """A hash of the rows' content, so that a file that was moved or saved again is still the same data."""
    prompt_hashes: np.ndarray
    """Equal for prompts with the same images that differ only in letter case, or in white space around them."""
    has_images: bool
    _positions: np.ndarray
    _store: RowStore
    _files: tuple[tuple[str, Path], ...]
    _shape: Shape
    columns: tuple[str, ...]
    """The names of the columns that occur in any row."""
    id: SetId = TRAIN

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Problem:
        at, number, row, seen = self._store[int(self._positions[index])]
        name, file = self._files[at]
        origin = f"{name}, row {number}"
        try:
            images = _images(row, self._shape, name, file) if seen else ()
        except ValueError as error:
            raise BadInput(f"{origin}: {error}") from None
        if digests(images) != seen:
            raise BadInput(f"{origin}: its image has changed since the run started.")
        problem = self._shape.problem(origin, row, images)
        absent = tuple(name for name in self.columns if name not in problem.columns)
        return replace(problem, absent=absent, set=self.id)

    def __iter__(self) -> Iterator[Problem]:
        return map(self.__getitem__, range(len(self)))

    def spread(self, most: int) -> list[Problem]:
        """At most `most` evenly spaced rows."""
        return [self[at] for at in range(0, len(self), -(-len(self) // most))]

    def only(self, chosen: np.ndarray) -> "DataSet":
        return replace(self, prompt_hashes=self.prompt_hashes[chosen], _positions=self._positions[chosen])


def read_data_set(files: dict[str, Path], shape: Shape) -> DataSet:
    """A name in `TOY_DATA` is a built-in data set, and its path is ignored."""
    return _read(tuple((name, file, _content_hash(name, file)) for name, file in files.items()), shape)


def _content_hash(name: str, file: Path) -> bytes:
    if name in TOY_DATA:
        return b""
    try:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").digest()
    except OSError as error:
        raise unreadable(name, error) from None


@functools.lru_cache(maxsize=32)  # The command line reads the data before it starts the flow, and then the flow does.
def _read(files: tuple[tuple[str, Path, bytes], ...], shape: Shape) -> DataSet:
    store, digest, hashes = RowStore(), hashlib.sha256(), bytearray()
    has_images, columns = False, set[str]()
    for at, (name, file, _) in enumerate(files):
        for number, row in _rows(name, file, shape):
            try:
                content = _CANONICAL.encode(row)
                if content.count(b"{") + content.count(b"[") > MAX_NESTING:
                    _check_nesting(row, 0)
                question = shape.question(row).strip().lower().encode()
                question = content if shape.is_for_environment else question
                seen = digests(_images(row, shape, name, file))
                hashes += hashlib.blake2s(question + seen, digest_size=8).digest()
            except UnicodeEncodeError:
                raise BadInput(f"{name}, row {number}: it holds half of a surrogate pair.") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"{name}, row {number}: {error}") from None
            digest.update(content + seen)
            store.append((at, number, row, seen))
            has_images |= bool(seen)
            columns.update(row if len(columns) < _MOST_COLUMNS else ())
    store.finish()
    places = tuple((name, file) for name, file, _ in files)
    if not hashes:
        raise BadInput(f"{places[0][0]} has no rows.")
    positions = np.arange(len(hashes) // 8, dtype=np.int32)
    return DataSet(
        digest.hexdigest(),
        np.frombuffer(hashes, "<u8"),
        has_images,
        positions,
        store,
        places,
        shape,
        tuple(sorted(columns)),
    )


def _images(row: Row, shape: Shape, name: str, file: Path) -> tuple[bytes, ...]:
    images = []
    for at, reference in enumerate(shape.images(row)):
        try:
            images.append(content_of(reference, file.parent))
            require_header(images[-1])
        except ValueError as error:
            is_unfetched = name.startswith("hf://") and isinstance(reference, str)
            advice = " Of a Hub data set only the data files are fetched, so download it whole, and name its folder."
            raise ValueError(f"{name_of(reference, at)} {error}.{advice * is_unfetched}") from None
    return tuple(images)


def _rows(name: str, file: Path, shape: Shape) -> NumberedRows:
    return (
        enumerate(TOY_DATA[name](), 1)
        if name in TOY_DATA
        else read_rows(name, file, shape.headings, is_strict=shape.is_strict)
    )


def _check_nesting(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)
