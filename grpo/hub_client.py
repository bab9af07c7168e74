"""Talks to the Hugging Face Hub or a mirror of it: downloads, time limits, and which failures are worth a retry."""

import errno
import functools
import hashlib
import json
import logging
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

import httpx
from huggingface_hub import HfApi, constants, get_cached_repo_tree, get_session, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from grpo.errors import BadInput, Unavailable, some_of

Result = TypeVar("Result")

SILENCE_SECONDS = 600.0
_LISTING_SECONDS = 30
_PARALLEL_FILES = 8
_LONG_LISTING = 1000  # From this length on, the listing in a repository's description may be cut short.
_PASSING_STATUSES = (408, 409, 412, 429)
# Xet, the Hub's storage, has a client in Rust. It raises plain ConnectionErrors and RuntimeErrors.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
# Xet's, a download that ends short, and the shared client when another thread has lost its connection.
_BROKEN_TRANSFER = re.compile(r"Network error|Request error|CAS Client Error|Consistency check failed|has been closed")

HUB_ERRORS = (OSError, ValueError, RuntimeError, httpx.HTTPError)
_log = logging.getLogger(__name__)


class Snapshot:
    """One commit of a repository, in the Hub's cache.

    A mirror's listing can be of another commit than its files, or be missing. So, as in `from_pretrained`, the commit
    is that of the first file that is fetched, and the others are fetched one by one at that commit.
    """

    def __init__(self, repository: str, kind: str, revision: str | None, failure: str) -> None:
        """`kind` is `model` or `dataset`. Error messages begin with `failure`."""
        self._repository, self._revision, self._failure = repository, revision, failure
        self._address: dict[str, Any] = {"repo_id": repository, "repo_type": kind}
        self._is_pinned = bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))
        self._branch = None if self._is_pinned else revision
        self._folder: Path | None = None
        self._goes_by_cache = constants.HF_HUB_OFFLINE
        self._unmatched: list[Sequence[str]] = []
        self._listing = functools.cache(self._fetch_listing)

    @property
    def folder(self) -> Path:
        """Named after the commit. It is known once `pin` has found a file."""
        assert self._folder
        return self._folder

    def pin(self, patterns: Sequence[str]) -> bool:
        """Settles on a commit, once: that of the first file that matches. Returns False if there is no such file."""
        with self._downloading():
            if self._folder is None and self._is_pinned:
                self._folder = self._cached_folder()
            if self._folder is None:
                try:
                    self._folder = self._fetch_first(patterns)
                except HUB_ERRORS:
                    self._folder = self._cached_folder()
                    if self._folder is None:
                        raise
        return self._folder is not None

    def find(self, patterns: Sequence[str], usual: Sequence[str] = (), sign_of_use: str | None = None) -> list[str]:
        """The names of the commit's files that match a pattern.

        Without a listing of the commit, the `usual` names are tried one by one. Without the Hub, a cache that another
        program has filled is trusted if it holds the file `sign_of_use` or, if none is named, in offline mode.
        """
        if not self.pin(patterns):
            self._unmatched.append(patterns)
            return []
        while self._unmatched:  # Now that the commit is known, its listing can confirm those, and they are recorded.
            if listed := self.find(self._unmatched.pop()):
                raise Unavailable(f"{self._failure}: it lists {some_of(listed)}, and did not serve it.")
        recorded = self._recorded(patterns)
        if recorded is not None and self._is_pinned:
            return recorded
        with self._downloading():
            try:
                names = self._ask(patterns, usual)
            except HUB_ERRORS:
                self._goes_by_cache = True
                if recorded is not None:
                    return recorded
                with suppress(CachedRepoTreeNotFoundError):
                    tree = get_cached_repo_tree(**self._address, revision=self.folder.name)
                    return _matching((file.path for file in tree), patterns)
                if not ((self.folder / sign_of_use).exists() if sign_of_use else constants.HF_HUB_OFFLINE):
                    raise
                _log.warning("The Hub cannot be asked which files %s has. The cached ones are used.", self._repository)
                cached = (file for file in self.folder.rglob("*") if file.is_file())
                return _matching((str(file.relative_to(self.folder)) for file in cached), patterns)
        self._record(patterns, names)
        return names

    def download(self, names: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Path]:
        """An `optional` file is left out, with a warning, if the Hub does not serve it or is down."""

        def fetch(name: str) -> Path | None:
            with self._downloading(name):
                try:
                    if not (self.folder / name).exists():
                        hf_hub_download(**self._address, filename=name, revision=self._revision_serving(name))
                except HUB_ERRORS as error:
                    if name not in optional or not (_is_absent(error) or self._goes_by_cache):
                        raise
                    _log.warning("%s lists %s, which cannot be fetched and is left out.", self._repository, name)
                    return None
                if not (self.folder / name).exists():  # The branch has moved since it was asked.
                    raise Unavailable(f"{self._failure}: {name} has just changed.")
                return self.folder / name

        return {name: file for name, file in _in_parallel(fetch, names).items() if file}

    def _cached_folder(self) -> Path | None:
        with suppress(FileNotFoundError):
            cache_only: dict[str, Any] = {"local_files_only": True, "ignore_patterns": "*"}
            return Path(snapshot_download(**self._address, revision=self._revision, **cache_only))
        return None

    def _fetch_first(self, patterns: Sequence[str]) -> Path | None:
        """Returns the folder that the file has come to."""
        literal = _literal(patterns)
        listed = [] if len(literal) == len(patterns) else _matching(self._listing(self._revision)[1], patterns)
        for name in [*literal, *listed]:
            try:
                revision = self._revision_serving(name) if self._is_pinned else self._revision
                return Path(hf_hub_download(**self._address, filename=name, revision=revision)).parents[name.count("/")]
            except HUB_ERRORS as error:
                if not _is_absent(error) or [name] == listed[-1:]:
                    raise
        return None

    def _ask(self, patterns: Sequence[str], usual: Sequence[str]) -> list[str]:
        try:
            commit, listed = self._listing(self.folder.name)
        except HUB_ERRORS as error:
            if _is_unreachable(error) or not (usual or len(_literal(patterns)) == len(patterns)):
                raise
            commit, listed = None, []
        if commit == self.folder.name:
            return _matching(listed, patterns)
        candidates = _matching([*listed, *usual, *_literal(patterns)], patterns)
        names = [name for name, is_there in _in_parallel(self._has, candidates).items() if is_there]
        if len(_literal(patterns)) < len(patterns):
            _log.warning(
                "The Hub does not list the commit %s of %s. Its files were asked for by name, which found: %s.",
                *(self.folder.name[:7], self._repository, some_of(names, 12) or "none"),
            )
        return names

    def _fetch_listing(self, revision: str | None) -> tuple[str | None, list[str]]:
        """The commit that is listed, if the Hub tells, and its files. A mirror may only list the branch's head."""
        api, failures = HfApi(), []
        for asked in dict.fromkeys([revision, self._branch]):
            try:
                described: Any = api.repo_info(**self._address, revision=asked, timeout=_LISTING_SECONDS)
                names = [file.rfilename for file in described.siblings or ()]
                if not 0 < len(names) < _LONG_LISTING:
                    names = api.list_repo_files(**self._address, revision=described.sha)
                return described.sha, names
            except HUB_ERRORS as error:
                if _is_unreachable(error) or is_passing(error):
                    raise
                failures.append(error)
        with suppress(*HUB_ERRORS):
            return None, api.list_repo_files(**self._address, revision=revision)
        raise failures[0]

    def _has(self, name: str) -> bool:
        try:
            self._revision_serving(name)
        except HUB_ERRORS as error:
            if _is_absent(error):
                return False
            raise
        return True

    def _revision_serving(self, name: str) -> str | None:
        """The commit itself or, for a mirror that knows its files only by their branch, that branch."""

        def commit_at(revision: str | None) -> str:
            return hf_hub_download(**self._address, filename=name, revision=revision, dry_run=True).commit_hash

        revision = wanted = self._revision if self._is_pinned else self.folder.name
        try:
            commit = commit_at(revision)
        except HUB_ERRORS as error:
            # The Hub itself says so when a commit has no such file. A mirror's bare 404 leaves that open.
            if isinstance(error, RemoteEntryNotFoundError) or not _is_absent(error):
                raise
            commit = commit_at(revision := self._branch)
            if commit != wanted and self._is_pinned:  # The file has been added since.
                raise
        if commit != wanted:
            # Files of two commits must not mix. A mirror that is between two catches up in time.
            kind = BadInput if self._is_pinned else Unavailable
            raise kind(f"{self._failure}: it serves {name} of the commit {commit}, and not of {wanted}.")
        return revision

    def _record_file(self, patterns: Sequence[str]) -> Path:
        key = hashlib.sha256(json.dumps(sorted(patterns)).encode()).hexdigest()[:16]
        return self.folder.parents[1] / "grpoflow" / f"{self.folder.name}-{key}.json"

    def _recorded(self, patterns: Sequence[str]) -> list[str] | None:
        with suppress(OSError, ValueError):
            return list(json.loads(self._record_file(patterns).read_bytes()))
        return None

    def _record(self, patterns: Sequence[str], names: list[str]) -> None:
        """The cache alone cannot tell a file that a commit lacks from one whose download was cut off."""
        with suppress(OSError):  # The cache may be read-only.
            file = self._record_file(patterns)
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(names))

    @contextmanager
    def _downloading(self, name: str | None = None) -> Iterator[None]:
        limit_hub_waits()
        try:
            yield
        except HUB_ERRORS as error:
            cause = f"the Hub answered {answer}." if (answer := answer_in(error)) else _first_line(_root(error))
            message = ": ".join(filter(None, (self._failure, name, cause)))
            # On a machine without a network, the name is more likely a mistyped path.
            can_pass = is_passing(error) and (self._folder is not None or not _lacks_network(error))
            raise (Unavailable if can_pass else BadInput)(message) from None


def answer_in(error: BaseException) -> str | None:
    """The status and reason, such as `403 Forbidden`, if the error comes from an answer of the Hub or of Xet."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError | httpx.HTTPStatusError):
            reason = getattr(cause, "server_message", None) or cause.response.reason_phrase
            return f"{cause.response.status_code} {reason}".partition("\n")[0].rstrip(". ")
        if found := _XET_STATUS.search(str(cause)):
            return f"{found[1]} {found[2]}"
    return None


def is_passing(error: BaseException) -> bool:
    """Whether the same request may well succeed later."""
    if status := _status(error):
        return status in _PASSING_STATUSES or (status >= 500 and status != 501)
    broken = httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError
    return any(isinstance(cause, broken) or _BROKEN_TRANSFER.search(str(cause)) for cause in _causes(error))


def limit_hub_waits() -> None:
    """huggingface_hub waits without a limit for most answers, and a stalled connection would hold a run for ever."""
    hooks = get_session().event_hooks["request"]
    if _fill_in_limits not in hooks:
        hooks.append(_fill_in_limits)


def _fill_in_limits(request: httpx.Request) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: given.get(phase) or SILENCE_SECONDS for phase in ("connect", "read", "write", "pool")
    }


def _status(error: BaseException) -> int | None:
    return int(answer[:3]) if (answer := answer_in(error)) else None


def _is_absent(error: BaseException) -> bool:
    """A mirror on an object store answers 403 for a file that it lacks."""
    of_the_file = not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)
    return of_the_file and isinstance(error, HfHubHTTPError | LocalEntryNotFoundError) and _status(error) in (403, 404)


def _is_unreachable(error: BaseException) -> bool:
    kinds = OfflineModeIsEnabled | httpx.ConnectError | httpx.ConnectTimeout
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _lacks_network(error: BaseException) -> bool:
    return isinstance(root := _root(error), socket.gaierror) or getattr(root, "errno", None) == errno.ENETUNREACH


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause:
        yield cause
        # httpcore keeps the system's error as an argument.
        cause = cause.__cause__ or next((part for part in cause.args if isinstance(part, BaseException)), None)


def _root(error: BaseException) -> BaseException:
    return list(_causes(error))[-1]


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _literal(patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not re.search(r"[*?[]", pattern)]


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Without hidden files."""
    matching = {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}
    return sorted(name for name in matching if "/." not in f"/{name}")


def _in_parallel(function: Callable[[str], Result], names: Sequence[str]) -> dict[str, Result]:
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        return dict(zip(names, pool.map(function, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
