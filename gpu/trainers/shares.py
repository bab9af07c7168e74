"""A replica's share of a step: its first rank reads the groups from the journal, and hands them to the others."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from checkpoints.journal.entry import Location
from checkpoints.journal.group_files import GroupReader
from gpu.workers.ranks import TIMEOUT, Ranks
from grpo.algorithm.batch import GroupPart
from grpo.algorithm.rollouts import Completion, Group
from grpo.config.recipe import Trainer

StoredShare = Sequence[Sequence[tuple[GroupPart, Location]]]
"""For each update, a replica's groups and where they are."""

_PROMPT_TOKENS, _COMPLETION_TOKENS = 384, 128


class ShareReader:
    def __init__(self, settings: Trainer, ranks: Ranks) -> None:
        """All ranks must call this together, as it creates process groups."""
        replicas: list[list[int]] = [[] for _ in range(settings.replicas)]
        for rank in range(ranks.size):
            replicas[settings.megatron.replica_of(rank, ranks.size)].append(rank)
        self._ranks, self._reader = ranks, replicas[settings.megatron.replica_of(ranks.rank, ranks.size)][0]
        is_split = settings.megatron.replica_size > 1
        self._replica = dist.new_subgroups_by_enumeration(replicas, TIMEOUT, "gloo")[0] if is_split else None

    def share(self, journal: Path, updates: StoredShare | None) -> list[list[Group]]:
        """Only the replica's first rank is given `updates`."""
        reader = GroupReader(journal)
        read: list[Any] = [[[part.of(reader.read(location)) for part, location in parts] for parts in updates or ()]]
        if self._replica:
            dist.broadcast_object_list(read, self._reader, self._replica)
        return list(read[0])

    def samples(self, journal: Path, locations: Sequence[Location]) -> list[Group]:
        """One completion of each group, short enough for a CPU and without its images. Only rank 0 is given any."""
        return self._ranks.of_first([_shortened(GroupReader(journal).read(location)) for location in locations])


def _shortened(group: Group) -> Group:
    first = group.completions[0]
    places = group.sequence_to(first, len(first.ids) - 1)
    ids, is_sampled = np.r_[group.prompt_ids, first.ids][places], np.r_[group.prompt_ids < 0, first.loss_mask][places]
    start = int(is_sampled.argmax()) or len(ids) - 1
    # Cut out the middle of the prompt, since a model depends heavily on its first tokens.
    prompt, ids = np.delete(ids[:start], slice(_PROMPT_TOKENS // 2, -_PROMPT_TOKENS // 2)), ids[start:]
    ids = ids[:_COMPLETION_TOKENS]
    short = Completion(ids, np.zeros(len(ids), np.float32), np.ones(len(ids), bool), "", truncated=False)
    return replace(group, prompt_ids=prompt, completions=(short,), images=(), prompt_experts=None)
