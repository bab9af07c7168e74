"""What the flow asks of an engine, and what it gets back. It needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from checkpoints.journal.entry import Stamp, StoredGroup
from grpo.algorithm.rollouts import Sampling


@dataclass(frozen=True)
class GenerationJob:
    """The rollouts that one version of the policy samples, or an evaluation."""

    assignments: Path
    """The file that lists the groups to generate. Finished groups are committed to the same folder."""
    stamp: Stamp
    sampling: Sampling


class Progress(NamedTuple):
    committed: list[StoredGroup]
    room: int
    """How many more waves the engine can use now."""
    losses: list[str]
    """For each episode that has lost its environment since the last report, the row and the cause."""
    steps: int = 0
    """How often it has drawn a token for its whole batch, since the last report."""
    tokens: int = 0
    warnings: Sequence[str] = ()
