"""Writes that are whole or absent, and hashes that show whether they still are."""

import ctypes
import errno
import glob
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from checkpoints.lock import Lock
from grpo.errors import Damaged, FolderLost, StorageFailed

_SCRATCH_MARK = ".partial-"
_STORAGE_CAUSES = {
    errno.ENOSPC: "The disk is full",
    errno.EDQUOT: "The disk quota is spent",
    errno.EFBIG: "A file is larger than the disk or the process's limit allows",
    errno.EROFS: "The file system is read-only",
    errno.EACCES: "There is no permission to write",
    errno.EPERM: "There is no permission to write",
}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PROBE_BYTES = 2**20
_HELD: list[Lock] = []


class FileRecord(BaseModel):
    bytes: int
    sha256: str


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns a refusal by the file system into `StorageFailed`, however a library has wrapped it."""
    require_held(path)
    try:
        yield
    except StorageFailed:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            # safetensors is written in Rust, and keeps the number only in its text.
            in_text = re.search(r"\(os error (\d+)\)", str(cause))
            number = int(in_text[1]) if in_text else getattr(cause, "errno", None)
            if number in _STORAGE_CAUSES:
                raise StorageFailed(
                    f"{_STORAGE_CAUSES[number]} ({os.strerror(number)}), so {path} could not be written. "
                    "What was saved before is unharmed."
                ) from error
            cause = cause.__cause__ or cause.__context__
        raise


def folder_lock(folder: Path) -> Lock:
    return Lock(folder / ".lock")


@contextmanager
def holding(folder: Path, if_taken: Exception) -> Iterator[None]:
    """Locks the folder. Once it is deleted or moved, this process writes nothing more under its path."""
    with ExitStack() as stack:
        try:
            with writing_to(folder):
                folder.mkdir(parents=True, exist_ok=True)
                _HELD.append(lock := stack.enter_context(folder_lock(folder)))
        except BlockingIOError:
            raise if_taken from None
        stack.callback(_HELD.remove, lock)
        yield


def require_held(path: Path) -> None:
    """Another run may by now have a folder of its own there."""
    for lock in _HELD:
        if path.is_relative_to(folder := lock.file.parent) and lock.is_lost():
            raise FolderLost(
                f"{folder}, or its file .lock, was deleted or moved while it was in use. "
                "If it was moved, `grpoflow resume` goes on from its new place."
            )


def require_room(folder: Path) -> None:
    """A full disk often shows only as a process that has died, since it could not even log why."""
    with suppress(OSError), writing_to(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        while probe.tell() < _PROBE_BYTES:
            probe.write(bytes(_PROBE_BYTES))
        os.fsync(probe.fileno())


def scratch_beside(path: Path) -> Path:
    """A hidden name on the same file system, so that a rename can put it in place."""
    return path.with_name(f".{path.name}{_SCRATCH_MARK}{uuid.uuid4().hex[:8]}")


def remove_scratch(folder: Path) -> None:
    """Clears away what a killed writer left. Only the holder of the run's lock may call it."""
    for path in folder.glob(f".*{_SCRATCH_MARK}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields a scratch file that takes the place of `path` if the block ends well."""
    scratch = scratch_beside(path)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        sync(path.parent)


def write_whole(path: Path, text: str, *, private: bool = False) -> None:
    with whole_file(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder that takes the place of `path` if the block ends well."""
    with writing_to(path), scratch_folder(path) as scratch:
        yield scratch
        put_in_place(scratch, path)


@contextmanager
def scratch_folder(beside: Path, mode: int = 0o777) -> Iterator[Path]:
    """It is removed at the end. If this process is killed, the next one that needs such a folder removes it."""
    remove_abandoned_scratch(beside)
    scratch = scratch_beside(beside)
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with Lock(Path(f"{scratch}.lock")) as lock:
        try:
            scratch.mkdir(mode)
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.file.unlink(missing_ok=True)


def remove_abandoned_scratch(beside: Path) -> None:
    for file in beside.parent.glob(f".{glob.escape(beside.name)}{_SCRATCH_MARK}*.lock"):
        with suppress(OSError):  # It is another user's.
            if file.with_suffix("").exists() and not Lock(file).is_taken():
                shutil.rmtree(file.with_suffix(""))
                file.unlink()


def put_in_place(scratch: Path, path: Path) -> None:
    for member in (*scratch.rglob("*"), scratch):
        sync(member)
    if not path.exists():
        scratch.rename(path)
    elif not _exchanged(scratch, path):
        # NFS cannot exchange, so there the path is absent for an instant.
        old = path.rename(scratch_beside(path))
        scratch.rename(path)
        scratch = old
    sync(path.parent)
    shutil.rmtree(scratch, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under its proper name."""
    shutil.rmtree(path.rename(scratch_beside(path)), ignore_errors=True)


def set_aside(path: Path, folder: Path) -> Path:
    target = folder / f"{path.parent.name}-{path.stem}-{uuid.uuid4().hex[:8]}{path.suffix}"
    with writing_to(target):
        folder.mkdir(exist_ok=True)
        return path.rename(target)


def record_files(folder: Path, known: Mapping[str, FileRecord] | None = None) -> dict[str, FileRecord]:
    known = known or {}
    names = sorted({str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} | known.keys())
    with ThreadPoolExecutor(8) as pool:
        return dict(
            zip(names, pool.map(lambda name: known.get(name) or record_file(folder / name), names), strict=True)
        )


def record_file(file: Path) -> FileRecord:
    with file.open("rb") as stream:
        return FileRecord(bytes=file.stat().st_size, sha256=hashlib.file_digest(stream, "sha256").hexdigest())


def verify_files(folder: Path, records: Mapping[str, FileRecord], *, hashes: bool = True) -> None:
    def problem(name: str) -> str | None:
        file, expected = folder / name, records[name]
        if leaves_folder(name):
            return f"{name} lies outside the folder"
        if not file.is_file():
            return f"{name} is missing"
        if file.stat().st_size != expected.bytes:
            return f"{name} has {file.stat().st_size:,} bytes instead of {expected.bytes:,}"
        has_changed = hashes and record_file(file) != expected
        return f"{name} has changed: its SHA-256 is not the recorded one" if has_changed else None

    with ThreadPoolExecutor(8) as pool:
        problems = [found for found in pool.map(problem, records) if found]
    if problems:
        raise Damaged(f"{folder} is damaged: {'; '.join(problems)}.")


def leaves_folder(name: str) -> bool:
    return Path(name).is_absolute() or ".." in Path(name).parts


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchanged(first: Path, second: Path) -> bool:
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    return renameat2 is not None and not renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
