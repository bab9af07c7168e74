"""Faulty workers for the doctor to find. Each is built in a process of its own, which it may spoil."""

import os
import signal
import subprocess
import time
from pathlib import Path

import torch

from checkpoints.tensor_files import DcpFolder
from gpu.doctor.collectives_worker import CollectivesWorker
from gpu.doctor.trainer_worker import TrainerWorker
from gpu.trainers import tree_attention
from gpu.workers.model_worker import ModelWorker


class LosesAnExchange(CollectivesWorker):
    def wrong_collectives(self):
        torch.distributed.all_to_all_single = lambda *_: None
        return super().wrong_collectives()


class Crashes(CollectivesWorker):
    def bus_bandwidth(self):
        if self.ranks.rank == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().bus_bandwidth()


class IgnoresTheTree(TrainerWorker):
    """Each completion sees the ones before it."""

    def start(self):
        tree_attention.attend = lambda query, key, value, *_: torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=True
        )
        super().start()


class ForgetsAMoment(TrainerWorker):
    def restore(self, checkpoint):
        read_into = DcpFolder.read_into

        def all_but_one(folder, targets):
            read_into(folder, targets)
            targets.get("exp_avg_sq/model.norm.weight", torch.zeros(1)).zero_()

        DcpFolder.read_into = all_but_one
        return super().restore(checkpoint)


class Hangs(TrainerWorker):
    def update(self, groups):
        hang(Path(os.environ["PID_FILE"]))


class SamplesFromTheBase(ModelWorker):
    """Its refits arrive and read back right, in a model that it does not sample from."""

    def start_generator(self, *arguments):
        super().start_generator(*arguments)
        self._unchanged = self._engine
        super().start_generator(*arguments)

    def generate(self, *arguments):
        refitted, self._engine = self._engine, self._unchanged
        groups = super().generate(*arguments)
        self._engine = refitted
        return groups


class NeverLearns(ModelWorker):
    def start_trainer(self, *arguments):
        settings = super().start_trainer(*arguments)
        apply = self._trainer.apply
        self._trainer.apply = lambda lr: apply(0.0)
        return settings


class HangsInGenerate(ModelWorker):
    def generate(self, *_):
        hang(Path(os.environ["PID_FILE"]))


def hang(pid_file):
    """With a child, as a compiler or an engine would have."""
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with pid_file.open("a") as pids:
        print(os.getpid(), child.pid, file=pids)
    time.sleep(600)
