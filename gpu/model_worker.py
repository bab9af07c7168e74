"""A process that holds the trainer, the generator, or both. It knows which version each of them has."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from checkpoints.saving import write_checkpoint
from checkpoints.store import Manifest
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from gpu.generators.protocol import Generator
from gpu.generators.rollout import roll_out
from gpu.generators.torch_generator import TorchGenerator
from gpu.host_memory import keep_freed_memory
from gpu.models import load_model
from gpu.refit.relay import Offer, Slot
from gpu.refit.transfer import Receiver, Sender
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.step import train_step
from grpo.errors import RefitFailed
from grpo.plan import Plan
from grpo.rollouts import Assignment, Group, Sampling
from grpo.tokenizer import Tokenizer


class ModelWorker:
    def __init__(self, model_folder: Path, plan: Plan, scratch: Path) -> None:
        self._folder, self._plan, self._scratch = model_folder, plan, scratch
        self._trained: int | None = None
        self._sampling: int | None = None
        if plan.device == "cpu":
            keep_freed_memory()
            # Without this, the experts of a MoE model sum their gradients in another order in each process.
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def start_trainer(self, checkpoint: Path | None, version: int) -> None:
        self._trainer = FsdpTrainer(self._folder, self._plan)
        if checkpoint:
            self._trainer.restore(checkpoint)
        self._trained = version
        # At a low priority, or on a CPU the passes' threads would all wait for the one that it displaces.
        self._saver = ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,))
        self._sender = Sender(self._trainer, int(self._plan.recipe.generator.bucket_megabytes * 10**6), self._scratch)
        self._trainer.discard()

    def start_generator(self) -> None:
        self._tokenizer = Tokenizer(self._folder, self._plan.recipe.data)
        trained = TensorNames(empty_model(self._folder), SafetensorsFolder(self._folder).described).trained
        self._generator = self._new_generator(trained)
        self._sampling = 0
        self._receiver = Receiver(self._generator, trained)

    def _new_generator(self, trained: Collection[str]) -> Generator:
        if self._plan.generator == "vllm":
            from gpu.generators.vllm_generator import VllmGenerator

            return VllmGenerator(self._folder, self._plan, trained)
        model = self._trainer.model if self._plan.shares_weights else load_model(self._folder, self._plan)
        return TorchGenerator(model, self._folder, self._plan.recipe.generator.max_batch)

    def generate(self, version: int, assignments: Sequence[Assignment], sampling: Sampling) -> list[Group]:
        _require_version("generator", self._trained if self._plan.shares_weights else self._sampling, version)
        return roll_out(self._generator, self._tokenizer, assignments, sampling)

    def sleep(self) -> None:
        self._sampling = None
        self._generator.sleep()

    def train(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        """A skipped step has no groups, and only moves the version on."""
        _require_version("trainer", self._trained, step - 1)
        self._trained = None
        metrics = train_step(self._trainer, groups, step, self._plan) if groups else {}
        self._trained = step
        return metrics

    def begin_save(self, scratch: Path, draft: Manifest) -> None:
        _require_version("trainer", self._trained, draft.step)
        self._save: Future[Manifest] = self._saver.submit(write_checkpoint, self._trainer.snapshot(), scratch, draft)

    def finished_save(self, wait: bool) -> Manifest | None:
        """Raises what the save raised."""
        return self._save.result() if wait or self._save.done() else None

    def begin_sending(self, version: int) -> Offer:
        _require_version("trainer", self._trained, version)
        return self._sender.begin(version)

    def fill_bucket(self, index: int) -> list[Slot]:
        return self._sender.fill(index)

    def finish_sending(self, read_back: set[str]) -> dict[str, int]:
        return self._sender.finish(read_back)

    def begin_receiving(self, offer: Offer) -> None:
        self._sampling, self._arriving = None, offer.version
        self._receiver.begin(offer)

    def load_bucket(self, slots: list[Slot]) -> None:
        self._receiver.load(slots)

    def finish_receiving(self) -> dict[str, int]:
        read_back = self._receiver.finish()
        self._sampling = self._arriving
        return read_back


def _require_version(role: str, held: int | None, needed: int) -> None:
    if held != needed:
        raise RefitFailed(f"The {role} holds version {held} of the weights, and version {needed} is needed.")
