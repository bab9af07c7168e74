"""What the flow knows of one step in the journal: where each group is stored, and its summary."""

import itertools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from checkpoints.versions import FORMAT
from grpo.algorithm.summaries import GroupSummary


@dataclass(frozen=True)
class Stamp:
    """What an entry was made with. One whose stamp no longer fits the run is set aside, or scored again."""

    version: int
    """Of the policy that sampled the entry. With partial rollouts, the latest that did."""
    settings: str
    """`Plan.fingerprint` at the time."""
    rewards: str | None = None
    """The fingerprint of the reward code. None until a round is scored."""
    scored: int = 0
    """How many of the groups are scored. Dynamic sampling adds others after them."""
    seconds: dict[str, float] = field(default_factory=dict)
    environment: str | None = None
    """The fingerprint of the tools' and the environment's code. It is stored as `world`."""

    def having_spent(self, stage: str, seconds: float) -> "Stamp":
        return replace(self, seconds=self.seconds | {stage: self.seconds.get(stage, 0) + seconds})

    def stored(self) -> dict[str, Any]:
        return {"format": FORMAT} | {"world" if key == "environment" else key: v for key, v in asdict(self).items()}

    @classmethod
    def of_stored(cls, stored: dict[str, Any]) -> "Stamp":
        return cls(**{"environment" if key == "world" else key: v for key, v in stored.items() if key != "format"})


class Location(NamedTuple):
    file: str
    """Within the journal's folder."""
    sha256: str | None
    """Of a commit. A step's own file has checksums on its pages instead."""
    row: int
    rows: int


class StoredGroup(NamedTuple):
    summary: GroupSummary
    location: Location


def stored_in(file: str, sha256: str | None, summaries: Iterable[GroupSummary]) -> list[StoredGroup]:
    """The groups of a file that holds exactly those, in that order, with a row for each completion."""
    groups, row = [], 0
    for summary in summaries:
        groups.append(StoredGroup(summary, Location(file, sha256, row, len(summary.completions))))
        row += len(summary.completions)
    return groups


@dataclass(frozen=True)
class Entry:
    groups: list[StoredGroup]
    """In the order of their ids."""
    stamp: Stamp

    @property
    def summaries(self) -> list[GroupSummary]:
        return [group.summary for group in self.groups]

    def from_each_set(self, count: int) -> list[StoredGroup]:
        """The first groups, taken from the sets in turn."""
        turns = {group.summary.set: itertools.count() for group in self.groups}
        return sorted(self.groups, key=lambda group: next(turns[group.summary.set]))[:count]

    def unscored(self, rewards: str) -> list[StoredGroup]:
        """Those without scores from the reward code of that fingerprint."""
        return self.groups[self.stamp.scored if self.stamp.rewards == rewards else 0 :]
