"""A process that holds one rank of the trainer, of the generator, or of both. It knows which version each has."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from checkpoints.saving import join_shares, write_share
from checkpoints.store import Manifest, Witness
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from gpu.environments.pool import EnvironmentPool
from gpu.generators.rollout import roll_out
from gpu.machine.hardware import find_hardware, require_usable_cuda
from gpu.processes.allocator import keep_freed_memory
from gpu.refit.broadcast_group import BroadcastGroup
from gpu.refit.relay import Offer, Slot
from gpu.refit.transfer import Receiver, Sender
from gpu.trainers.step import train_step
from gpu.trainers.witness import witness_of
from gpu.workers import ranks
from gpu.workers.backends import new_generator, new_trainer
from gpu.workers.rendezvous import GroupRank, Rendezvous
from grpo.algorithm.rollouts import Assignment, Group, Sampling
from grpo.data.tokenizer import Tokenizer
from grpo.errors import RefitFailed
from grpo.planning.memory import Fit
from grpo.planning.plan import Hardware, ModelRole, Plan
from grpo.turns.code import EnvironmentCode

_ALONE, _NO_CODE = GroupRank(), EnvironmentCode()


class ModelWorker:
    def __init__(
        self, model_folder: Path, plan: Plan, address: str = "127.0.0.1", hardware: Hardware | None = None
    ) -> None:
        self._folder, self._address = model_folder, address
        if plan.device == "cuda" and not plan.recipe.cluster.is_local:
            require_usable_cuda()
        # Only now is a remote node's GPU known, and no model has been loaded into it yet.
        self._plan = plan if plan.recipe.cluster.is_local else replace(plan, hardware=hardware or find_hardware())
        self._trained: int | None = None
        self._sampling: int | None = None
        self._link: BroadcastGroup | None = None
        ranks.use_address(address)
        if plan.device == "cpu":
            keep_freed_memory()
            # Without this, the experts of a MoE model sum their gradients in another order in each process.
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def hardware(self) -> Hardware:
        return self._plan.hardware

    def host_rendezvous(self, folder: Path | None) -> Rendezvous:
        return ranks.host_rendezvous(folder, self._address, self._plan.recipe.cluster.ports)

    def start_trainer(
        self, checkpoint: Path | None, version: int, place: GroupRank = _ALONE, fit: Fit | None = None
    ) -> dict[str, Any]:
        """Returns the backend's own settings."""
        self._share_out(fit, "trainer")
        self._trainer = new_trainer(self._folder, self._plan, ranks.join(place, self._plan.device))
        if checkpoint:
            self._trainer.restore(checkpoint)
        self._trained = version
        # At a low priority, or on a CPU the passes' threads would all wait for the one that it displaces.
        self._saver = ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,))
        bucket_bytes = int(self._plan.recipe.generator.bucket_megabytes * 10**6)
        self._sender = Sender(self._trainer, bucket_bytes, torch.device(self._plan.device))
        self._trainer.discard()
        return self._trainer.settings

    def start_generator(
        self, place: GroupRank = _ALONE, code: EnvironmentCode = _NO_CODE, fit: Fit | None = None
    ) -> None:
        self._share_out(fit, "generator")
        recipe, self._speaks_for_engine = self._plan.recipe, place.rank == 0
        trained = TensorNames(empty_model(self._folder), SafetensorsFolder(self._folder).described).trained
        shared = self._trainer if self._plan.shares_weights else None
        self._generator = new_generator(self._folder, self._plan, trained, place, shared)
        self._environments = EnvironmentPool(code, recipe.turns, ranks.Ranks(place.rank, place.size))
        self._tokenizer = Tokenizer(self._folder, recipe.data, self._environments.schemas)
        self._sampling = 0
        self._receiver = Receiver(self._generator, trained)

    def _share_out(self, fit: Fit | None, role: ModelRole) -> None:
        """Plans for this worker's own GPU, with the fit that the flow has chosen for all."""
        self._plan = self._plan.on(self._plan.hardware, fit or self._plan.fit, role)

    def generate(self, version: int, assignments: Sequence[Assignment], sampling: Sampling) -> list[Group]:
        """All ranks of an engine come to the same groups, and its first returns them."""
        _require_version("generator", self._trained if self._plan.shares_weights else self._sampling, version)
        groups = roll_out(self._generator, self._tokenizer, assignments, sampling, self._environments)
        return groups if self._speaks_for_engine else []

    def sleep(self) -> None:
        self._sampling = None
        self._generator.sleep()

    def train(self, step: int, shares: Sequence[Sequence[Group]], is_stale: bool = False) -> dict[str, float]:
        """`shares` has this rank's groups for each update. A skipped step has none, and only moves the version on."""
        _require_version("trainer", self._trained, step - 1)
        self._trained = None
        metrics = train_step(self._trainer, shares, step, self._plan, is_stale) if shares else {}
        self._trained = step
        return metrics

    def witness(self, samples: Sequence[Group]) -> Witness:
        return witness_of(self._trainer, samples, self._plan)

    def begin_save(self, scratch: Path, step: int) -> None:
        _require_version("trainer", self._trained, step)
        self._in_background(partial(write_share, self._trainer.snapshot(), scratch, self._trainer.ranks.rank))

    def begin_joining(self, scratch: Path, draft: Manifest) -> None:
        self._in_background(partial(join_shares, scratch, draft))

    def finished_save(self, wait: bool) -> tuple[Any, float] | None:
        """The result of the work in the background, and its seconds. Raises what that raised."""
        return self._save.result() if wait or self._save.done() else None

    finished_joining = finished_save

    def _in_background(self, work: Callable[[], Any]) -> None:
        def timed() -> tuple[Any, float]:
            began = time.monotonic()
            return work(), time.monotonic() - began

        self._save: Future[tuple[Any, float]] = self._saver.submit(timed)

    def link(self, place: GroupRank) -> None:
        self.unlink()
        self._link = BroadcastGroup(place, self._plan.device)

    def unlink(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def begin_sending(self, version: int, sends: bool) -> Offer:
        _require_version("trainer", self._trained, version)
        return self._sender.begin(version, sends, self._link)

    def fill_bucket(self) -> list[Slot]:
        return self._sender.fill()

    def finish_sending(self, read_back: set[str]) -> dict[str, int]:
        return self._sender.finish(read_back)

    def release_memory(self) -> None:
        self._sender.release()

    def begin_receiving(self, offer: Offer) -> None:
        self._sampling, self._arriving = None, offer.version
        self._receiver.begin(offer, self._link)

    def load_bucket(self, slots: list[Slot]) -> None:
        self._receiver.load(slots)

    def finish_receiving(self) -> dict[str, int]:
        return self._receiver.finish()

    def wake(self) -> None:
        """Ends a refit that has been verified."""
        self._generator.wake()
        self._sampling = self._arriving


def _require_version(role: str, held: int | None, needed: int) -> None:
    if held != needed:
        raise RefitFailed(f"The {role} holds version {held} of the weights, and version {needed} is needed.")
