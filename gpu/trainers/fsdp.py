"""The `fsdp` backend: trains a transformers model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from checkpoints.saving import Snapshot
from checkpoints.tensor_files import DcpFolder, SafetensorsFolder
from checkpoints.tensor_names import TensorNames
from gpu.models import load_model
from gpu.trainers.backbone import Backbone
from gpu.trainers.head import Head
from gpu.trainers.head_loss import backward_through_head, chunked_logprobs
from gpu.trainers.master_weights import MOMENTS, MasterWeights
from gpu.trainers.protocol import Logprobs, Update
from grpo.loss import TokenLogprobs, token_targets
from grpo.objective import Objective, objective_of
from grpo.packing import Tree
from grpo.plan import Plan
from grpo.rollouts import Completion, Group

_Network = tuple[Backbone, Head]


class FsdpTrainer:
    def __init__(self, model_folder: Path, plan: Plan) -> None:
        recipe = plan.recipe
        self._recipe, self._device = recipe, torch.device(plan.device)
        self.microbatch_tokens = recipe.trainer.microbatch_tokens
        self.model = load_model(model_folder, plan)
        files = SafetensorsFolder(model_folder)
        self._names = TensorNames(self.model, files.described)
        self.optimizer = MasterWeights(self.model, recipe.optimizer, recipe.trainer.optimizer_offload)
        if plan.dtype != "float32":  # The files may be more exact than the model in memory.
            self._names.load(files, self.optimizer.masters)
        self._policy = _network(self.model, plan)
        # Always from the base model's files, whatever checkpoint the policy is restored from.
        self._reference = _network(load_model(model_folder, plan), plan) if recipe.algorithm.kl else None
        self._forget_sums()

    def logprobs(self, groups: Sequence[Group]) -> Logprobs:
        found: dict[Completion, np.ndarray] = {}
        for batch in self._microbatches([Tree(group.prompt_ids, group.completions) for group in groups]):
            found |= _by_completion(batch, self._logprobs(self._policy, batch).sampled)
        return found

    def accumulate(self, groups: Sequence[Group], old: Logprobs | None = None) -> Logprobs:
        objective = objective_of(groups, self._recipe)
        self._divisor += objective.divisor
        self._tokens += objective.tokens
        # Left on the device until the end, so that the host can prepare a micro-batch while the last one runs.
        results = [(batch, self._backward(batch, objective, old)) for batch in self._microbatches(objective.trees)]
        return {c: values for batch, logprobs in results for c, values in _by_completion(batch, logprobs).items()}

    def apply(self, lr: float) -> Update:
        (loss, kl, clipped), divisor, tokens = self._sums.tolist(), self._divisor or 1.0, self._tokens or 1
        self._forget_sums()
        return Update(loss / divisor, kl / divisor, clipped / tokens, self.optimizer.step(lr, divisor))

    def _forget_sums(self) -> None:
        self._sums, self._divisor, self._tokens = torch.zeros(3, device=self._device), 0.0, 0

    def discard(self) -> None:
        self._forget_sums()
        self.optimizer.forget_gradients()
        torch.cuda.empty_cache()

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._names.to_stored(dict(self.model.named_parameters()))

    def snapshot(self) -> Snapshot:
        def on_host(tensors: dict[str, torch.Tensor], prefix: str = "") -> dict[str, torch.Tensor]:
            stored = self._names.to_stored(tensors)
            return {prefix + name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in stored}

        state = {"updates": torch.tensor(self.optimizer.updates)}
        for kind in MOMENTS:
            state |= on_host(self.optimizer.moment(kind), f"{kind}/")
        return Snapshot(on_host(self.optimizer.masters), state)

    def restore(self, checkpoint: Path) -> None:
        self._names.load(DcpFolder(checkpoint / "weights"), self.optimizer.masters)
        self.optimizer.copy_to_model()
        state, updates = DcpFolder(checkpoint / "optimizer"), torch.tensor(0)
        for kind in MOMENTS:
            self._names.load(state, self.optimizer.moment(kind), f"{kind}/")
        state.read_into({"updates": updates})
        self.optimizer.updates = int(updates)

    def _microbatches(self, trees: Sequence[Tree]) -> Iterator[list[Tree]]:
        return self._policy[0].microbatches(trees, self.microbatch_tokens)

    @torch.no_grad()
    def _logprobs(self, network: _Network, batch: list[Tree]) -> TokenLogprobs:
        (backbone, head), ids = network, self._ids(batch)
        with backbone.hidden_states(batch, self.microbatch_tokens) as hidden:
            return chunked_logprobs(head.logprobs, head.chunks(len(ids), self.microbatch_tokens), hidden, ids)

    def _backward(self, batch: list[Tree], objective: Objective, old: Logprobs | None) -> torch.Tensor:
        (backbone, head), ids = self._policy, self._ids(batch)
        reference = self._logprobs(self._reference, batch).whole if self._reference else None
        targets = token_targets(_completions(batch), objective, old, reference, self._device)
        with backbone.hidden_states(batch, self.microbatch_tokens) as hidden:
            chunks = head.chunks(len(ids), self.microbatch_tokens)
            gradient, logprobs, sums = backward_through_head(
                head.logprobs, chunks, hidden, ids, targets, self._recipe.algorithm
            )
            hidden.backward(gradient)
        self._sums += sums
        return logprobs

    def _ids(self, batch: list[Tree]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([c.ids for c in _completions(batch)])).to(self._device).long()


def _network(model: torch.nn.Module, plan: Plan) -> _Network:
    head = Head(model, plan)  # First, as it runs the model, which should not set off a compilation.
    return Backbone(model, plan), head


def _completions(batch: list[Tree]) -> list[Completion]:
    return [branch for tree in batch for branch in tree.branches]


def _by_completion(batch: list[Tree], logprobs: torch.Tensor) -> dict[Completion, np.ndarray]:
    completions = _completions(batch)
    pieces = logprobs.cpu().split([len(c.ids) for c in completions])
    return {completion: piece.numpy() for completion, piece in zip(completions, pieces, strict=True)}
