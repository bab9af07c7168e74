"""The `fsdp` backend: trains a transformers model, on one worker or sharded over many."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from checkpoints.saving import Snapshot
from checkpoints.tensor_files import DcpFolder
from gpu.models.routers import routers_of
from gpu.trainers.adamw import MOMENTS
from gpu.trainers.backbone import Backbone
from gpu.trainers.head import Head
from gpu.trainers.head_loss import backward_through_head, chunked_logprobs, completion_ids
from gpu.trainers.master_weights import MasterWeights
from gpu.trainers.protocol import Logprobs, Update
from gpu.trainers.rows import Packer, Rows
from gpu.trainers.sharding import ShardedModel
from gpu.trainers.update_stats import UpdateStats
from gpu.workers.ranks import Ranks
from grpo.algorithm.custom import CustomMethod
from grpo.algorithm.loss import TokenLogprobs, token_targets
from grpo.algorithm.objective import IDLE, Objective, objective_of
from grpo.algorithm.packing import Tree, by_completion, completions_in, tree_of
from grpo.algorithm.rollouts import Completion, Group
from grpo.planning.plan import Plan

_Network = tuple[Backbone, Head]
_ALONE = Ranks()


class FsdpTrainer:
    speaks_for_its_copy = True

    def __init__(self, model_folder: Path, plan: Plan, ranks: Ranks = _ALONE) -> None:
        self._recipe, self._device, self.ranks = plan.recipe, torch.device(plan.device), ranks
        self._algorithm, self.microbatch_tokens = plan.algorithm, plan.fit.microbatch_tokens
        self._sharded = ShardedModel(model_folder, plan, ranks)
        self.model, self.described = self._sharded.model, self._sharded.described
        self._custom = CustomMethod(plan.method_code, plan.recipe)
        self._policy = _network(self._sharded, model_folder, plan, self._custom.needs_entropy)
        self.routers = routers_of(self.model) if plan.recipe.rollout.router_replay else None
        offload = plan.fit.optimizer_offload
        self.optimizer = MasterWeights(self._sharded.trained(), plan.recipe, offload, ranks)
        if plan.dtype != "float32":  # The files may have more precision than the compute dtype.
            self._sharded.load_first_values(self.optimizer.masters)
        # Always from the base model's files, whatever checkpoint the policy is restored from.
        needs_copy = plan.recipe.algorithm.kl and not self._sharded.adapter
        self._reference = (
            _network(ShardedModel(model_folder, plan, ranks), model_folder, plan) if needs_copy else self._policy
        )
        self._packer, self.stats = Packer(plan, ranks), UpdateStats(self._device, ranks)
        self.settings: dict[str, Any] = {}
        self._compiled_for: int | None = None
        self._copies_snapshots = not plan.saves_in_place

    def logprobs(self, groups: Sequence[Group]) -> Logprobs:
        found: dict[Completion, np.ndarray] = {}
        trees = [tree_of(group) for group in groups]
        for batch in self._packer.microbatches(trees, self.microbatch_tokens):
            rows, ids = self._tokens(batch or IDLE.trees)
            with self._replaying(rows):
                logprobs = self._logprobs(self._policy, rows, ids).sampled
            found |= by_completion(completions_in(batch), logprobs.cpu().numpy())
        return found

    def accumulate(self, groups: Sequence[Group], old: Logprobs | None = None) -> Logprobs:
        self._compile_every_length()
        objective = objective_of(groups, self._recipe, self._custom.advantage)
        self.stats.count(objective)
        # Left on the device until the end, so that the host can prepare a micro-batch while the last one runs.
        results = [
            (batch, self._backward(batch, objective, old) if batch else self._backward(IDLE.trees, IDLE, None))
            for batch in self._packer.microbatches(objective.trees, self.microbatch_tokens)
        ]
        return {
            c: row
            for batch, logprobs in results
            for c, row in by_completion(completions_in(batch), logprobs.cpu().numpy()).items()
        }

    def apply(self, lr: float) -> Update:
        return self.stats.close(partial(self.optimizer.step, lr))

    def discard(self) -> None:
        self.stats.clear()
        self.optimizer.forget_gradients()
        torch.cuda.empty_cache()

    def weights(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        return self._sharded.weights(only)

    def snapshot(self) -> Snapshot:
        state = {"updates": torch.tensor(self.optimizer.updates)} if self.ranks.rank == 0 else {}
        share = partial(self._sharded.share_on_host, copy=self._copies_snapshots)
        for kind in MOMENTS:
            state |= share(self.optimizer.moment(kind), f"{kind}/")
        return Snapshot(share(self.optimizer.masters), state)

    def restore(self, checkpoint: Path) -> None:
        self._sharded.load(DcpFolder(checkpoint / "weights"), self.optimizer.masters)
        self.optimizer.copy_to_model()
        state, updates = DcpFolder(checkpoint / "optimizer"), torch.tensor(0)
        for kind in MOMENTS:
            self._sharded.load(state, self.optimizer.moment(kind), f"{kind}/")
        state.read_into({"updates": updates})
        self.optimizer.updates = int(updates)

    def _compile_every_length(self) -> None:
        """Runs a zero-weight pass at every padded length, so that no later step waits for the compiler."""
        if self._compiled_for == self.microbatch_tokens:
            return
        for length in reversed(self._packer.compiled_lengths(self.microbatch_tokens)):
            self._backward(IDLE.trees, IDLE, None, length)
            if self._recipe.algorithm.optimizer_steps > 1:
                self._logprobs(self._policy, *self._tokens(IDLE.trees, length))
        self._compiled_for = self.microbatch_tokens

    @torch.no_grad()
    def _logprobs(self, network: _Network, rows: Rows, ids: torch.Tensor) -> TokenLogprobs:
        backbone, head = network
        with backbone.hidden_states(rows) as hidden:
            return chunked_logprobs(head.logprobs, head.chunks(len(ids), self.microbatch_tokens), hidden, ids)

    def _reference_logprobs(self, rows: Rows, ids: torch.Tensor) -> torch.Tensor:
        with self._sharded.adapter.turned_off() if self._sharded.adapter else nullcontext():
            return self._logprobs(self._reference, rows, ids).whole

    def _backward(self, batch: list[Tree], objective: Objective, old: Logprobs | None, length: int = 0) -> torch.Tensor:
        (backbone, head), (rows, ids) = self._policy, self._tokens(batch, length)
        reference = self._reference_logprobs(rows, ids) if self._recipe.algorithm.kl else None
        targets = token_targets(completions_in(batch), objective, old, reference, self._device)
        with self._replaying(rows), backbone.hidden_states(rows) as hidden:
            chunks = head.chunks(len(ids), self.microbatch_tokens)
            gradient, logprobs, sums = backward_through_head(
                head.logprobs, chunks, hidden, ids, targets, self._algorithm, self._custom.loss
            )
            hidden.backward(gradient)
        self.stats.sums += sums
        return logprobs

    def _replaying(self, rows: Rows) -> AbstractContextManager[None]:
        """For the policy's passes. The KL reference is another model, and makes its own choices."""
        return self.routers.replaying(rows.experts()) if self.routers else nullcontext()

    def _tokens(self, batch: list[Tree], length: int = 0) -> tuple[Rows, torch.Tensor]:
        rows = self._packer.rows(batch, self.microbatch_tokens, length)
        return rows, completion_ids(completions_in(batch), self._device)


def _network(sharded: ShardedModel, folder: Path, plan: Plan, with_entropy: bool = False) -> _Network:
    backbone = Backbone(sharded, folder, plan)
    return backbone, Head(backbone.logits, plan, with_entropy)
