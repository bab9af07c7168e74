"""The results of a batch's reward calls, each written as it comes, so that a retry does not pay for it again."""

import json
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from checkpoints.files import writing_to
from grpo.rewards.results import RewardResult


class ScoreLog:
    """Each scorer writes a file of its own, and reads those of all. Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None = None, writer: str = "") -> None:
        self._path = folder and log_file(folder, writer)
        self._known: dict[str, list[RewardResult]] = {}
        for file in folder.glob(log_file(folder, "*").name) if folder else ():
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # What a killed writer left half done is computed again.
                    key, results = json.loads(line)
                    self._known[key] = [RewardResult(*result) for result in results]

    def get(self, key: str) -> list[RewardResult] | None:
        return self._known.get(key)

    def add(self, key: str, results: list[RewardResult]) -> None:
        if self._path:
            with writing_to(self._path), self._path.open("ab") as stream:
                stream.write(b"\n" + json.dumps([key, [*map(astuple, results)]]).encode())


def log_file(folder: Path, writer: str) -> Path:
    return folder / f"scores-{writer}.jsonl"
