"""The worker for the `gradient` and `checkpoint` checks. It uses only the `Trainer` protocol."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from checkpoints.files import FileRecord
from checkpoints.saving import join_shares, write_share
from checkpoints.store import Manifest
from gpu.doctor.made_up_groups import made_up_groups
from gpu.doctor.rank import Rank
from gpu.doctor.reference import plain_gradient
from gpu.machine.hardware import find_hardware, require_usable_cuda
from gpu.workers.backends import new_trainer
from grpo.algorithm.rollouts import Group

_MOMENTUM = "exp_avg/"


class TrainerWorker(Rank):
    def start(self) -> None:
        if self.plan.device == "cuda":
            require_usable_cuda()
        if not self.plan.recipe.cluster.is_local:
            self.plan = self.plan.on(find_hardware())
        self._folder = Path(self.plan.recipe.model.name)
        self._trainer = new_trainer(self._folder, self.plan, self.ranks)

    def update(self, groups: Sequence[Group]) -> None:
        self._trainer.accumulate(groups)
        self._trainer.apply(self.plan.recipe.optimizer.lr)

    def gradient_errors(self) -> dict[str, float]:
        """The relative gradient error of each tensor in this rank's snapshot, after the first update."""
        # After one update, AdamW's first moment is (1 - beta1) x the gradient, and every backend can export it.
        state, scale = self._trainer.snapshot().optimizer, 1 - self.plan.recipe.optimizer.betas[0]
        return {
            name: float((state[_MOMENTUM + name] / scale - due).norm() / due.norm())
            for name, due in plain_gradient(self._folder, made_up_groups()).items()
            if _MOMENTUM + name in state
        }

    def save(self, scratch: Path) -> tuple[dict[str, FileRecord], list[str]]:
        """Returns this rank's files, and the names of its tensors that hold only zeros."""
        self._saved = self._state()
        files = write_share(self._trainer.snapshot(), scratch, self.ranks.rank)
        return files, [name for name, tensor in self._saved.items() if not tensor.any()]

    def join_shares(self, scratch: Path, draft: Manifest) -> Manifest:
        return join_shares(scratch, draft)

    def restore(self, checkpoint: Path) -> list[str]:
        """Restores into a new trainer. Returns the names of the tensors that differ from what was saved."""
        del self._trainer
        gc.collect()
        self._trainer = new_trainer(self._folder, self.plan, self.ranks)
        self._trainer.restore(checkpoint)
        restored = self._state()
        return [name for name, saved in self._saved.items() if not torch.equal(restored[name], saved)]

    def _state(self) -> dict[str, torch.Tensor]:
        """Copies of the master weights, the optimizer state, and the weights in the compute dtype."""
        snapshot = self._trainer.snapshot()
        state = {f"master/{name}": tensor for name, tensor in snapshot.weights.items()} | snapshot.optimizer
        copies = {name: tensor.clone() for name, tensor in state.items()}
        return copies | {name: tensor.to("cpu", copy=True) for name, tensor in self._trainer.weights()}
