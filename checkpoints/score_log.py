"""The scores of the batch under way, each written as it comes, so that a retried stage does not pay for it again."""

import json
from contextlib import suppress
from pathlib import Path
from typing import IO, Self

from checkpoints.files import writing_to
from grpo.rewards.results import RewardResult


class ScoreLog:
    """Without a path it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._stream: IO[bytes] | None = None
        self._known: dict[str, list[RewardResult]] = {}

    def __enter__(self) -> Self:
        if self._path:
            with writing_to(self._path):
                self._stream = self._path.open("a+b", buffering=0)
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError):  # What a killed writer left half done is computed again.
                    key, results = json.loads(line)
                    self._known[key] = [RewardResult(*result) for result in results]
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream:
            self._stream.close()

    def get(self, key: str) -> list[RewardResult] | None:
        return self._known.get(key)

    def add(self, key: str, results: list[RewardResult]) -> None:
        if self._path and self._stream:
            with writing_to(self._path):
                self._stream.write(b"\n" + json.dumps([key, [(v.score, v.details) for v in results]]).encode())
