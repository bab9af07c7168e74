"""The workers that hold the teacher. They load it only when a batch needs it, so a replay does without."""

from collections.abc import Sequence
from pathlib import Path

from checkpoints.journal.entry import Stamp, StoredGroup
from gpu.workers.manager import WorkerManager
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.batch import evenly_packed


def teacher_scores(
    manager: WorkerManager, model: Path, folder: Path, groups: Sequence[StoredGroup], stamp: Stamp
) -> list[StoredGroup]:
    """Has the groups committed again to `folder`, with the teacher's log-probabilities."""
    manager.fill("teacher")
    if (teachers := manager.teachers) is None:  # By another call's fault.
        raise ConnectionError("The teacher was lost.")
    size = len(teachers.names)
    if teachers.version is None:
        shared = manager.reservation.rendezvous_folder
        rendezvous = (
            manager.call_first("start", teachers, lambda own: own.host_rendezvous(shared)) if size > 1 else None
        )
        manager.call("start", teachers, lambda own, rank: own.start_teacher(model, GroupRank(rank, size, rendezvous)))
        teachers.version = 0
    tokens = [summary.prompt_tokens + sum(c.tokens for c in summary.completions) for summary, _ in groups]
    shares = [[groups[at].location for at in share] for share in evenly_packed(tokens, size)[1]]
    written = manager.call("score", teachers, lambda own, rank: own.teach(folder, shares[rank], stamp))
    return [group for own in written for group in own]
