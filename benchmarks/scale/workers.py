"""A rank that computes nothing, but writes, reads and answers as much as a real one."""

from collections import deque
from itertools import count
from pathlib import Path

import numpy as np

from checkpoints.files import FileRecord
from checkpoints.journal.group_files import GroupReader, write_commit
from checkpoints.journal.handouts import read_handout
from checkpoints.store import Witness
from gpu.generators.jobs import Progress
from gpu.refit.messages import Bucket
from grpo.algorithm.rollouts import Completion, Group

# As long as what torch makes for CUDA IPC.
_HANDLE_BYTES = 450
_PROMPT_TOKENS = 100
_READ_BACK = [f"model.layers.{layer}.self_attn.o_proj.weight" for layer in range(0, 94, 11)]
_CHECKSUM = 2**52


class StandIn:
    def __init__(self, model, plan, address, hardware, name):
        self._plan, self._name, self._rank = plan, name, int(name.split("-")[1])
        self._is_first_of_engine = self._rank % plan.engine_size == 0
        self._waiting, self._commits = deque(), count()

    def hardware(self):
        return self._plan.hardware

    def host_rendezvous(self, folder):
        return "127.0.0.1", 1

    def start_trainer(self, *_):
        return {}

    def generate(self, job, positions, has_more, snapshots):
        """Each group is a commit of its own, which makes for the most calls."""
        self._waiting.extend(positions)
        position, copies = self._waiting.popleft(), job.sampling.completions
        room = max(self._plan.recipe.generator.max_batch // copies - len(self._waiting), 0)
        if not self._is_first_of_engine:
            return None
        assignment, length = read_handout(job.assignments, position), job.sampling.max_new_tokens
        arrays = np.ones(length, np.int32), np.full(length, -1, np.float32), np.ones(length, bool)
        versions = np.full(length, job.stamp.version, np.int32)
        completions = tuple(Completion(*arrays, str(copy % 3), False, versions=versions) for copy in range(copies))
        group = Group(assignment.id, assignment.problem_index, "", np.ones(_PROMPT_TOKENS, np.int32), completions)
        folder = job.assignments.parent
        file = f"{folder.name}/{self._name}-{next(self._commits)}.parquet"
        return Progress(write_commit(folder.parent, file, [group], job.stamp), room, [])

    def accumulate(self, step, journal, share, earlier):
        reader = GroupReader(journal)
        for part, location in (pair for update in share or () for pair in update):
            part.of(reader.read(location))

    def train(self, step, journal, share, earlier):
        self.accumulate(step, journal, share, earlier)
        return {} if self._rank else {"microbatch_tokens": self._plan.fit.microbatch_tokens}

    def prepare_sending(self, version, sends, folder):
        return Bucket(2**29, bytes(_HANDLE_BYTES), "\0grpoflow-refit-" + "0" * 32)

    def send_weights(self, place, names):
        return names and dict.fromkeys(names, _CHECKSUM)

    def prepare_receiving(self, version):
        return _READ_BACK * self._is_first_of_engine

    def receive_weights(self, bucket, place):
        return [_CHECKSUM] * len(_READ_BACK)

    def witness(self, journal, samples):
        return Witness()

    def begin_save(self, scratch: Path, step):
        scratch.mkdir(parents=True, exist_ok=True)

    def finished_save(self):
        return {f"weights/__{self._rank}_0.distcp": FileRecord(bytes=0, sha256="0" * 64)}

    def join_save(self, scratch, draft):
        return draft

    def _nothing(self, *_):
        pass

    release_memory = start_generator = sleep = finish_refit = _nothing
