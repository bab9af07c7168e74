"""A process that holds one rank of the trainer, of the generator, of both, or of the teacher."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from checkpoints.files import FileRecord
from checkpoints.journal.entry import Location, Stamp, StoredGroup
from checkpoints.journal.group_files import GroupReader, new_commit
from checkpoints.journal.snapshots import Snapshot
from checkpoints.saving import join_shares, write_share
from checkpoints.store import Manifest, Witness, verify_share
from checkpoints.tensor_names import tensors_in_use
from gpu.environments.pool import EnvironmentPool
from gpu.generators.engine import Engine
from gpu.generators.jobs import GenerationJob, Progress
from gpu.machine.hardware import find_hardware, require_usable_cuda
from gpu.processes.allocator import keep_freed_memory
from gpu.refit.messages import Bucket
from gpu.refit.transfer import Receiver, Sender
from gpu.trainers.accumulation import Accumulation
from gpu.trainers.demonstrations import DemonstrationWriter
from gpu.trainers.shares import ShareReader, StoredShare
from gpu.trainers.step import train_step
from gpu.trainers.witness import witness_of
from gpu.workers import ranks
from gpu.workers.backends import new_generator, new_teacher, new_trainer
from gpu.workers.rendezvous import GroupRank, Rendezvous
from grpo.data.problems import SetId
from grpo.data.tokenizer import Tokenizer
from grpo.errors import Damaged, RefitFailed
from grpo.planning.memory import Fit
from grpo.planning.plan import Hardware, ModelRole, Plan
from grpo.turns.calls import Schemas
from grpo.turns.code import TurnCode

_ALONE, _NO_CODE = GroupRank(), TurnCode()


class ModelWorker:
    def __init__(
        self,
        model_folder: Path,
        plan: Plan,
        address: str = "127.0.0.1",
        hardware: Hardware | None = None,
        name: str = "worker",
    ) -> None:
        self._folder, self._address, self._name = model_folder, address, name
        if plan.device == "cuda" and not plan.recipe.cluster.is_local:
            require_usable_cuda()
        # Only now is a remote node's GPU known, and no model has been loaded into it yet.
        self._plan = plan if plan.recipe.cluster.is_local else replace(plan, hardware=hardware or find_hardware())
        self._trained: int | None = None
        self._sampling: int | None = None
        self._accumulation: Accumulation | None = None
        self._refit_ends: list[Sender | Receiver] = []
        self._refit_rendezvous: Rendezvous | None = None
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

    def verify_checkpoint(self, checkpoint: Path, rank: int, size: int) -> str | None:
        """Hashes this rank's files, and returns any damage. Raising it would cost the worker its process."""
        try:
            verify_share(checkpoint, rank, size)
        except Damaged as damage:
            return str(damage)
        return None

    def start_trainer(
        self, checkpoint: Path | None, version: int, place: GroupRank = _ALONE, fit: Fit | None = None
    ) -> dict[str, Any]:
        """The first rank returns the backend's own settings."""
        self._share_out(fit, "trainer")
        self._trainer = new_trainer(self._folder, self._plan, ranks.join(place, self._plan.device))
        if checkpoint:
            self._trainer.restore(checkpoint)
        self._trained = version
        # At a low priority, or on a CPU the passes' threads would all wait for the one that it displaces.
        self._saver = ThreadPoolExecutor(1, initializer=os.nice, initargs=(10,))
        bucket_bytes = int(self._plan.recipe.generator.bucket_megabytes * 10**6)
        self._sender = Sender(self._trainer, bucket_bytes, torch.device(self._plan.device))
        self._refit_ends.append(self._sender)
        self._shares = ShareReader(self._plan.recipe.trainer, self._trainer.ranks)
        self._trainer.discard()
        return {} if place.rank else self._trainer.settings

    def start_generator(self, place: GroupRank = _ALONE, code: TurnCode = _NO_CODE, fit: Fit | None = None) -> None:
        self._share_out(fit, "generator")
        recipe, self._is_first_of_engine = self._plan.recipe, place.rank == 0
        trained = tensors_in_use(self._folder, text_alone=self._plan.architecture.trains_on_text_alone)
        shared = self._trainer if self._plan.shares_weights else None
        generator = new_generator(self._folder, self._plan, trained, place, shared)
        environments = EnvironmentPool(code, recipe.turns, ranks.Ranks(place.rank, place.size))
        tokenizer, writer = Tokenizer(self._folder, recipe.data), None if place.rank else self._name
        self._engine, self._sampling = Engine(generator, tokenizer, environments, self._plan, writer), 0
        self._receiver = Receiver(generator, trained, torch.device(self._plan.device))
        self._refit_ends.append(self._receiver)

    def start_teacher(self, folder: Path, place: GroupRank = _ALONE) -> None:
        self._share_out(None, "teacher")
        self._teacher = new_teacher(folder, self._plan, ranks.join(place, self._plan.device))

    def teach(self, folder: Path, locations: Sequence[Location], stamp: Stamp) -> list[StoredGroup]:
        """Commits those groups again, to `folder`, with the teacher's log-probabilities."""
        groups = [*map(GroupReader(folder.parent).read, locations)]
        return new_commit(folder, self._name, self._teacher.scored(groups), stamp)

    def write_demonstrations(
        self, job: GenerationJob, positions: Sequence[int], tools: Mapping[SetId, Schemas]
    ) -> list[StoredGroup]:
        return self._demonstrations.write(job, positions, tools, with_logprobs=False)

    def measure_demonstrations(
        self, job: GenerationJob, positions: Sequence[int], tools: Mapping[SetId, Schemas]
    ) -> list[StoredGroup]:
        _require_version("trainer", self._trained, job.stamp.version)
        return self._demonstrations.write(job, positions, tools, with_logprobs=True)

    @cached_property
    def _demonstrations(self) -> DemonstrationWriter:
        return DemonstrationWriter(self._trainer, self._folder, self._plan.recipe.data, self._name)

    def _share_out(self, fit: Fit | None, role: ModelRole) -> None:
        """Plans for this worker's own GPU, with the fit that the flow has chosen for all."""
        self._plan = self._plan.on(self._plan.hardware, fit or self._plan.fit, role)

    def generate(
        self, job: GenerationJob, positions: Sequence[int], has_more: bool, snapshots: Sequence[Snapshot] = ()
    ) -> Progress | None:
        """Submits those groups to the engine, and polls it. One call for both keeps the GPU's pause short."""
        _require_version("generator", self._trained if self._plan.shares_weights else self._sampling, job.stamp.version)
        self._engine.submit(job, positions, snapshots)
        progress = self._engine.poll(has_more=has_more)
        return progress if self._is_first_of_engine else None

    def save_unfinished(self, pauses: bool) -> list[Snapshot]:
        return self._engine.save_unfinished(pauses=pauses)

    def sleep(self) -> None:
        self._sampling = None
        self._engine.generator.sleep()

    def accumulate(self, step: int, journal: Path, share: StoredShare | None, earlier: int) -> None:
        """Adds an instalment to the gradient of the step's only update."""
        _require_version("trainer", self._trained, step - 1)
        (groups,) = self._shares.share(journal, share)
        self._accumulation = self._after_instalments(earlier)
        self._accumulation.add(groups)

    def train(self, step: int, journal: Path, share: StoredShare | None, earlier: int = 0) -> dict[str, float]:
        """A skipped step has no updates in its share, and only moves the version on. Rank 0 returns the metrics."""
        _require_version("trainer", self._trained, step - 1)
        self._trained, updates, begun = None, self._shares.share(journal, share), self._after_instalments(earlier)
        metrics = train_step(self._trainer, updates, step, self._plan, begun) if updates else {}
        self._trained = step
        return {} if self._trainer.ranks.rank else metrics

    def _after_instalments(self, count: int) -> Accumulation:
        """Takes the gradient that so many have made. With a count of 0, it starts from nothing."""
        held, self._accumulation = self._accumulation, None
        if count and not (held and len(held.instalments) == count):
            raise RuntimeError(f"The trainer does not hold the gradient of {count} instalments.")
        if held and not count:
            self._trainer.discard()
        return held if held and count else Accumulation(self._trainer)

    def witness(self, journal: Path, samples: Sequence[Location]) -> Witness | None:
        """The last rank returns it, since with a pipeline only the last stage knows the log-probabilities."""
        self._accumulation = None  # It frees the gradient's memory.
        witness, own = (
            witness_of(self._trainer, self._shares.samples(journal, samples), self._plan),
            self._trainer.ranks,
        )
        return witness if own.rank == own.size - 1 else None

    def begin_save(self, scratch: Path, step: int) -> None:
        _require_version("trainer", self._trained, step)
        self._save = self._saver.submit(write_share, self._trainer.snapshot(), scratch, self._trainer.ranks.rank)

    def finished_save(self) -> dict[str, FileRecord]:
        """Waits for this rank's files. It is called in the lane for saving, like `join_save`."""
        return self._save.result()

    def join_save(self, scratch: Path, draft: Manifest) -> Manifest:
        return self._saver.submit(join_shares, scratch, draft).result()

    def prepare_sending(self, version: int, sends: bool, rendezvous_folder: Path | None) -> Bucket | None:
        """A rank that does not send still helps to gather the tensors."""
        _require_version("trainer", self._trained, version)
        bucket = self._sender.prepare(sends=sends, is_colocated=self._plan.request.colocated)
        if bucket is None or self._plan.request.colocated:
            return bucket
        self._refit_rendezvous = self._refit_rendezvous or self.host_rendezvous(rendezvous_folder)
        return replace(bucket, rendezvous=self._refit_rendezvous)

    def send_weights(self, place: GroupRank | None, read_back: list[str] | None) -> dict[str, int] | None:
        """Rank 0 is told which tensors are read back, and returns their checksums."""
        checksums = self._sender.transfer(place, self._trainer.ranks.of_first(read_back or []))
        return None if self._trainer.ranks.rank else checksums

    def release_memory(self) -> None:
        self._sender.release()

    def release_cache(self) -> None:
        """What decoding has left with torch's allocator, which another process on this GPU cannot use."""
        torch.cuda.empty_cache()

    def prepare_receiving(self, version: int) -> list[str]:
        """An engine's first rank returns the names of the tensors that are read back."""
        self._sampling, self._arriving = None, version
        names = self._receiver.prepare()
        return names if self._is_first_of_engine else []

    def receive_weights(self, bucket: Bucket, place: GroupRank | None) -> list[int] | None:
        return self._receiver.transfer(bucket, place)

    def finish_refit(self) -> None:
        """Once the flow has compared the checksums."""
        self._engine.generator.wake()
        self._sampling = self._arriving

    def abort_refit(self) -> None:
        """An urgent call, which ends the transfer under way."""
        for end in self._refit_ends:
            end.aborted.set()


def _require_version(role: str, held: int | None, needed: int) -> None:
    if held != needed:
        raise RefitFailed(f"The {role} holds version {held} of the weights, and version {needed} is needed.")
