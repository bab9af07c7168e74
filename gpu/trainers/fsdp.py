"""The `fsdp` backend: trains a transformers model, on one worker or sharded over many."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from checkpoints.saving import Snapshot
from checkpoints.tensor_files import DcpFolder, SafetensorsFolder
from gpu.ranks import Ranks
from gpu.trainers.backbone import Backbone
from gpu.trainers.head import Head
from gpu.trainers.head_loss import backward_through_head, chunked_logprobs
from gpu.trainers.master_weights import MOMENTS, MasterWeights
from gpu.trainers.protocol import Logprobs, Update
from gpu.trainers.sharding import ShardedModel
from grpo.loss import TokenLogprobs, token_targets
from grpo.objective import IDLE, Objective, objective_of
from grpo.packing import Tree, by_completion, completions_in
from grpo.plan import Plan
from grpo.rollouts import Completion, Group

_Network = tuple[Backbone, Head]
_ALONE = Ranks()


class FsdpTrainer:
    def __init__(self, model_folder: Path, plan: Plan, ranks: Ranks = _ALONE) -> None:
        self._recipe, self._device, self.ranks = plan.recipe, torch.device(plan.device), ranks
        self.microbatch_tokens = plan.recipe.trainer.microbatch_tokens
        self._sharded = ShardedModel(model_folder, plan, ranks)
        self.model, self.described = self._sharded.model, self._sharded.described
        self._policy = _network(self._sharded, plan)
        self.optimizer = MasterWeights(self.model, plan.recipe.optimizer, plan.recipe.trainer.optimizer_offload, ranks)
        if plan.dtype != "float32":  # The files may be more exact than the model in memory.
            self._sharded.load(SafetensorsFolder(model_folder), self.optimizer.masters)
        # Always from the base model's files, whatever checkpoint the policy is restored from.
        self._reference = _network(ShardedModel(model_folder, plan, ranks), plan) if plan.recipe.algorithm.kl else None
        self._forget_sums()

    def logprobs(self, groups: Sequence[Group]) -> Logprobs:
        found: dict[Completion, np.ndarray] = {}
        for batch in self._microbatches([Tree(group.prompt_ids, group.completions) for group in groups]):
            logprobs = self._logprobs(self._policy, batch or IDLE.trees).sampled
            found |= by_completion(batch, logprobs.cpu().numpy())
        return found

    def accumulate(self, groups: Sequence[Group], old: Logprobs | None = None) -> Logprobs:
        objective = objective_of(groups, self._recipe)
        self._divisor += objective.divisor
        self._tokens += objective.tokens
        # Left on the device until the end, so that the host can prepare a micro-batch while the last one runs.
        results = [
            (batch, self._backward(batch, objective, old) if batch else self._backward(IDLE.trees, IDLE, None))
            for batch in self._microbatches(objective.trees)
        ]
        return {
            c: row for batch, logprobs in results for c, row in by_completion(batch, logprobs.cpu().numpy()).items()
        }

    def apply(self, lr: float) -> Update:
        own = torch.tensor([*self._sums.tolist(), self._divisor, self._tokens], dtype=torch.float64)
        loss, kl, clipped, divisor, tokens = self.ranks.total(own).tolist()
        self._forget_sums()
        divisor = divisor or 1.0
        return Update(loss / divisor, kl / divisor, clipped / (tokens or 1), self.optimizer.step(lr, divisor))

    def discard(self) -> None:
        self._forget_sums()
        self.optimizer.forget_gradients()
        torch.cuda.empty_cache()

    def weights(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        return self._sharded.whole(self._sharded.parameters(), only)

    def snapshot(self) -> Snapshot:
        state = {"updates": torch.tensor(self.optimizer.updates)} if self.ranks.rank == 0 else {}
        for kind in MOMENTS:
            state |= self._sharded.share_on_host(self.optimizer.moment(kind), f"{kind}/")
        return Snapshot(self._sharded.share_on_host(self.optimizer.masters), state)

    def restore(self, checkpoint: Path) -> None:
        self._sharded.load(DcpFolder(checkpoint / "weights"), self.optimizer.masters)
        self.optimizer.copy_to_model()
        state, updates = DcpFolder(checkpoint / "optimizer"), torch.tensor(0)
        for kind in MOMENTS:
            self._sharded.load(state, self.optimizer.moment(kind), f"{kind}/")
        state.read_into({"updates": updates})
        self.optimizer.updates = int(updates)

    def _forget_sums(self) -> None:
        self._sums, self._divisor, self._tokens = torch.zeros(3, device=self._device), 0.0, 0

    def _microbatches(self, trees: Sequence[Tree]) -> list[list[Tree]]:
        """As many on every rank, since each pass needs all of them. An empty one stands for a pass over nothing."""
        batches = list(self._policy[0].microbatches(trees, self.microbatch_tokens))
        return batches + [[]] * (max(self.ranks.each(len(batches))) - len(batches))

    @torch.no_grad()
    def _logprobs(self, network: _Network, batch: list[Tree]) -> TokenLogprobs:
        (backbone, head), ids = network, self._ids(batch)
        with backbone.hidden_states(batch, self.microbatch_tokens) as hidden:
            return chunked_logprobs(head.logprobs, head.chunks(len(ids), self.microbatch_tokens), hidden, ids)

    def _backward(self, batch: list[Tree], objective: Objective, old: Logprobs | None) -> torch.Tensor:
        (backbone, head), ids = self._policy, self._ids(batch)
        reference = self._logprobs(self._reference, batch).whole if self._reference else None
        targets = token_targets(completions_in(batch), objective, old, reference, self._device)
        with backbone.hidden_states(batch, self.microbatch_tokens) as hidden:
            chunks = head.chunks(len(ids), self.microbatch_tokens)
            gradient, logprobs, sums = backward_through_head(
                head.logprobs, chunks, hidden, ids, targets, self._recipe.algorithm_in_force
            )
            hidden.backward(gradient)
        self._sums += sums
        return logprobs

    def _ids(self, batch: list[Tree]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([c.ids for c in completions_in(batch)])).to(self._device).long()


def _network(sharded: ShardedModel, plan: Plan) -> _Network:
    head = Head(sharded.model, plan)
    with torch.no_grad():  # Before the layers are compiled, which this should not set off.
        sharded.run(head.require_same_logits)
    sharded.end_pass()
    return Backbone(sharded, plan), head
