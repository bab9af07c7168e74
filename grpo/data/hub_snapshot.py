"""Downloads one commit of a repository from the Hugging Face Hub or a mirror of it."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from huggingface_hub import HfApi, constants, get_cached_repo_tree, hf_hub_download, snapshot_download
from huggingface_hub.errors import CachedRepoTreeNotFoundError, RemoteEntryNotFoundError

from grpo.data.hub_client import (
    HUB_ERRORS,
    is_absent,
    is_passing,
    is_unreachable,
    lacks_network,
    limit_hub_waits,
    reason_for,
    status_of,
)
from grpo.errors import BadInput, Unavailable, some_of

Result = TypeVar("Result")

_LISTING_SECONDS = 30
_PARALLEL_FILES = 8
_LONG_LISTING = 1000  # From this length on, the listing in a repository's description may be cut short.
_log = logging.getLogger(__name__)


class _Found(NamedTuple):
    names: list[str]
    basis: Literal["listed", "guessed", "doubtful"]
    """`guessed`: found by requesting likely names. `doubtful`: one of those got a 403, which may not mean absent."""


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
        self._refusals: dict[str, BaseException] = {}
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

    def find(
        self, patterns: Sequence[str], usual: Sequence[str] = (), signs_of_use: Sequence[Sequence[str]] = ()
    ) -> list[str]:
        """The names of the commit's files that match a pattern.

        Without a listing of the commit, the `usual` names are tried one by one. Without the Hub, a cache that another
        program has filled is trusted if it holds a file of each group in `signs_of_use` or, with none, in offline mode.
        """
        if not self.pin(patterns):
            self._unmatched.append(patterns)
            return []
        while self._unmatched:  # Recheck and record the patterns that matched nothing before the commit was known.
            if listed := self.find(self._unmatched.pop()):
                self.raise_refusal(listed)
                raise self._not_served(listed)
        recorded = self._recorded(patterns)
        if recorded and recorded.basis == "listed" and self._is_pinned:
            return recorded.names
        with self._downloading():
            try:
                found = self._ask(patterns, usual, recorded)
            except HUB_ERRORS as error:
                self._goes_by_cache = True
                # A busy Hub is worth retrying, so in that case trust the cache only if it is known to be complete.
                is_busy = is_passing(error) and not is_unreachable(error)
                if known := self._listed_earlier(patterns, recorded):
                    return known.names
                if recorded and not (is_busy and recorded.basis == "doubtful"):
                    return recorded.names
                cached = self._cached_names()
                is_used = all(_matching(cached, group) for group in signs_of_use)
                if is_busy or not (is_used if signs_of_use else constants.HF_HUB_OFFLINE):
                    raise
                _log.warning("The Hub cannot be asked which files %s has. The cached ones are used.", self._repository)
                return _matching(cached, patterns)
        if found.basis == "listed":
            for name in set(_matching(self._refusals, patterns)) - set(found.names):
                del self._refusals[name]
        self._record(patterns, found)
        return found.names

    def raise_refusal(self, patterns: Sequence[str]) -> None:
        """Raises the 403 of a required file. Elsewhere a 403 counts as a missing file, as some mirrors answer so."""
        for name in _matching(self._refusals, patterns):
            with self._downloading(name):
                raise self._refusals[name]

    def download(self, names: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Path]:
        """An `optional` file is left out, with a warning, if the Hub does not serve it or is down."""

        def fetch(name: str) -> Path | None:
            with self._downloading(name):
                try:
                    if not (self.folder / name).exists():
                        hf_hub_download(**self._address, filename=name, revision=self._revision_serving(name))
                except HUB_ERRORS as error:
                    if name not in optional or not (is_absent(error) or self._goes_by_cache):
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

    def _cached_names(self) -> list[str]:
        return [str(file.relative_to(self.folder)) for file in self.folder.rglob("*") if file.is_file()]

    def _listed_earlier(self, patterns: Sequence[str], recorded: _Found | None) -> _Found | None:
        if recorded and recorded.basis == "listed":
            return recorded
        with suppress(CachedRepoTreeNotFoundError):  # `snapshot_download` keeps the listing.
            tree = get_cached_repo_tree(**self._address, revision=self.folder.name)
            return _Found(_matching((file.path for file in tree), patterns), "listed")
        return None

    def _not_served(self, listed: Sequence[str]) -> Unavailable:
        return Unavailable(f"{self._failure}: it lists {some_of(listed)}, and did not serve it.")

    def _fetch_first(self, patterns: Sequence[str]) -> Path | None:
        """Downloads the first file that matches, and returns its snapshot folder."""
        literal = _literal(patterns)
        listed = [] if len(literal) == len(patterns) else _matching(self._listing(self._revision)[1], patterns)
        for name in [*literal, *listed]:
            try:
                revision = self._revision_serving(name) if self._is_pinned else self._revision
                return Path(hf_hub_download(**self._address, filename=name, revision=revision)).parents[name.count("/")]
            except HUB_ERRORS as error:
                self._note_absence(name, error)
        if listed:
            self.raise_refusal(listed)
            raise self._not_served(listed)
        return None

    def _ask(self, patterns: Sequence[str], usual: Sequence[str], recorded: _Found | None) -> _Found:
        is_guessable = bool(usual) or len(_literal(patterns)) == len(patterns)
        try:
            commit, listed = self._listing(self.folder.name)
        except HUB_ERRORS as error:
            if is_unreachable(error) or not is_guessable:
                raise
            commit, listed = None, []
        if commit == self.folder.name:
            return _Found(_matching(listed, patterns), "listed")
        known = self._listed_earlier(patterns, recorded)
        if known and (known is recorded or not is_guessable):
            return known
        candidates = _matching([*listed, *usual, *_literal(patterns)], patterns)
        served = [name for name, is_there in _in_parallel(self._has, candidates).items() if is_there]
        # What the commit was once seen to have, it still has.
        names = _matching([*served, *self._cached_names(), *(recorded.names if recorded else ())], patterns)
        # A listing without a commit id is taken to be of this commit, unless the served files contradict it.
        if not (is_guessable or (commit is None and names == candidates) or _are_all_shards(names, patterns)):
            raise Unavailable(
                f"{self._failure}: it does not list the commit {self.folder.name[:7]} that it serves, so the files "
                f"that match {some_of(sorted(patterns))} cannot be known. Try again later, or name the files."
            )
        if len(_literal(patterns)) < len(patterns):
            _log.warning(
                "The Hub does not list the commit %s of %s. Its files were asked for by name, which found: %s.",
                *(self.folder.name[:7], self._repository, some_of(names, 12) or "none"),
            )
        return _Found(names, "doubtful" if self._refusals.keys() & set(candidates) - set(names) else "guessed")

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
                if is_unreachable(error) or is_passing(error):
                    raise
                failures.append(error)
        with suppress(*HUB_ERRORS):
            return None, api.list_repo_files(**self._address, revision=revision)
        raise failures[0]

    def _has(self, name: str) -> bool:
        try:
            self._revision_serving(name)
        except HUB_ERRORS as error:
            self._note_absence(name, error)
            return False
        self._refusals.pop(name, None)
        return True

    def _note_absence(self, name: str, error: BaseException) -> None:
        """Re-raises `error` unless it means that the file is missing. Remembers a 403."""
        if not is_absent(error):
            raise error
        if status_of(error) == 403:
            self._refusals[name] = error

    def _revision_serving(self, name: str) -> str | None:
        """The commit itself or, for a mirror that knows its files only by their branch, that branch."""

        def commit_at(revision: str | None) -> str:
            return hf_hub_download(**self._address, filename=name, revision=revision, dry_run=True).commit_hash

        revision = wanted = self._revision if self._is_pinned else self.folder.name
        try:
            commit = commit_at(revision)
        except HUB_ERRORS as error:
            # The Hub itself says so when a commit has no such file. A mirror's bare 404 leaves that open.
            if isinstance(error, RemoteEntryNotFoundError) or not is_absent(error):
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

    def _recorded(self, patterns: Sequence[str]) -> _Found | None:
        with suppress(OSError, ValueError, TypeError):
            return _Found(**json.loads(self._record_file(patterns).read_bytes()))
        return None

    def _record(self, patterns: Sequence[str], found: _Found) -> None:
        """The cache alone cannot tell a file that a commit lacks from one whose download was cut off."""
        with suppress(OSError):  # The cache may be read-only.
            file = self._record_file(patterns)
            file.parent.mkdir(exist_ok=True)
            file.write_text(json.dumps(found._asdict()))

    @contextmanager
    def _downloading(self, name: str | None = None) -> Iterator[None]:
        limit_hub_waits()
        try:
            yield
        except HUB_ERRORS as error:
            message = ": ".join(filter(None, (self._failure, name, reason_for(error))))
            # On a machine without a network, the name is more likely a mistyped path.
            can_pass = is_passing(error) and (self._folder is not None or not lacks_network(error))
            raise (Unavailable if can_pass else BadInput)(message) from None


def _literal(patterns: Sequence[str]) -> list[str]:
    return [pattern for pattern in patterns if not re.search(r"[*?[]", pattern)]


def _matching(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Without hidden files."""
    matching = {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}
    return sorted(name for name in matching if "/." not in f"/{name}")


def _are_all_shards(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """Names such as `train-00000-of-00002.parquet` say themselves how many files `train-*` stands for."""
    if not names or len(set(patterns)) != 1:
        return False
    stem = re.escape(patterns[0].removesuffix("*"))
    shards = [re.fullmatch(rf"{stem}(\d+)-of-0*{len(names)}\b[^/]*", name) for name in names]
    return {int(shard[1]) for shard in shards if shard} == set(range(len(names)))


def _in_parallel(function: Callable[[str], Result], names: Sequence[str]) -> dict[str, Result]:
    pool = ThreadPoolExecutor(_PARALLEL_FILES)
    try:
        return dict(zip(names, pool.map(function, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
