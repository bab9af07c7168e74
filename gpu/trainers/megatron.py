"""The `megatron` backend: the same loss and update as `fsdp`, through megatron-core's layers and schedules."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func

from checkpoints.saving import Snapshot
from checkpoints.tensor_files import DcpFolder, SafetensorsFolder
from gpu.models.megatron.config import in_force
from gpu.models.megatron.head import ShardedHead
from gpu.models.megatron.layers import TrainingPass
from gpu.models.megatron.network import Network
from gpu.models.megatron.optimizer import ShardedOptimizer
from gpu.trainers.adamw import MOMENTS
from gpu.trainers.head import Head
from gpu.trainers.head_loss import backward_through_head, chunked_logprobs, completion_ids
from gpu.trainers.protocol import Logprobs, Update
from gpu.trainers.rows import Packer, Rows
from gpu.trainers.update_stats import UpdateStats
from gpu.workers.ranks import Ranks
from grpo.algorithm.custom import CustomMethod
from grpo.algorithm.loss import TokenLogprobs, token_targets
from grpo.algorithm.objective import IDLE, Objective, objective_of
from grpo.algorithm.packing import Tree, by_completion, completions_in, tree_of
from grpo.algorithm.rollouts import Completion, Group
from grpo.data.images.processor import processor_of
from grpo.planning.plan import Plan


@dataclass(frozen=True)
class _Pass:
    trees: list[Tree]
    own: list[Completion]
    """The completions that this context-parallel rank takes through the output layer. It may have none."""
    own_tokens: np.ndarray
    """Their places among the pass's completion tokens."""


# (pass index, hidden states of `own`) -> (the scalar to backpropagate, the result to keep)
_Finish = Callable[[int, torch.Tensor], tuple[torch.Tensor, Any]]
_IDLE = completions_in(IDLE.trees)


class MegatronTrainer:
    def __init__(self, model_folder: Path, plan: Plan, ranks: Ranks) -> None:
        self._recipe, self._device, self.ranks = plan.recipe, torch.device(plan.device), ranks
        self._split = split = plan.recipe.trainer.megatron
        self._algorithm, self.microbatch_tokens = plan.algorithm, plan.fit.microbatch_tokens
        self.network = Network(model_folder, plan, split, ranks)
        self.described, self.settings = self.network.weights.described, in_force(self.network.config, split)
        self.routers = self.network.routers
        self.optimizer = ShardedOptimizer(self.network, plan.recipe, ranks)
        if plan.dtype != "float32":  # The files may have more precision than the compute dtype.
            self.optimizer.load(SafetensorsFolder(model_folder), "master")
        # Always from the base model's files, whatever checkpoint the policy is restored from.
        self._reference = Network(model_folder, plan, split, ranks) if plan.recipe.algorithm.kl else None
        head = ShardedHead if split.tensor_parallel > 1 else Head
        self._custom = CustomMethod(plan.method_code, plan.recipe)
        self._heads = {self.network: head(self.network.own_logits, plan, self._custom.needs_entropy)}
        self._heads |= {self._reference: head(self._reference.own_logits, plan)} if self._reference else {}
        pieces = 2 * split.context_parallel if split.context_parallel > 1 else 1
        self._packer, self.stats = Packer(plan, ranks, split.tensor_parallel * pieces), UpdateStats(self._device, ranks)
        self._processor = partial(processor_of, model_folder, plan.recipe.data.processor_args)
        self._context_rank = parallel_state.get_context_parallel_rank()
        # The tensor-parallel ranks of the last stage all come to the same numbers.
        self._reports = self.network.is_last and parallel_state.get_tensor_model_parallel_rank() == 0
        self.speaks_for_its_copy = self._reports and self._context_rank == 0

    def logprobs(self, groups: Sequence[Group]) -> Logprobs:
        """Empty on all but the last pipeline stage."""
        passes = self._passes([tree_of(group) for group in groups])
        own = [found.sampled.cpu().numpy() for found in self._logprobs(self.network, passes)]
        if not self.network.is_last:
            return {}
        everyones: list[Any] = [None] * self._split.context_parallel
        dist.all_gather_object(everyones, own, parallel_state.get_context_parallel_group())
        return {
            completion: values
            for rank, theirs in enumerate(everyones)
            for one, row in zip(passes, theirs, strict=True)
            for completion, values in by_completion(completions_in(one.trees)[rank :: len(everyones)], row).items()
        }

    def accumulate(self, groups: Sequence[Group], old: Logprobs | None = None) -> Logprobs:
        objective = objective_of(groups, self._recipe, self._custom.advantage)
        passes = self._passes(objective.trees)
        references = [found.whole for found in self._logprobs(self._reference, passes)] if self._reference else []

        def finish(at: int, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            work = (passes[at].own, objective, old) if passes[at].own else (_IDLE, IDLE, None)
            return self._loss(hidden, *work, references[at] if references else None)

        self.optimizer.prepare()
        found = self._run(self.network, passes, finish, forward_only=False)
        if not self._reports:
            return {}
        if self.speaks_for_its_copy:
            self.stats.count(objective)
        rows = zip(passes, found, strict=True)
        return {c: values for one, row in rows for c, values in by_completion(one.own, row.cpu().numpy()).items()}

    def apply(self, lr: float) -> Update:
        return self.stats.close(partial(self.optimizer.step, lr))

    def discard(self) -> None:
        self.stats.clear()
        for network in self._heads:
            network.forget_pass()
        self.optimizer.release_gradients()

    def weights(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        return self.network.weights.whole(only)

    def snapshot(self) -> Snapshot:
        share, updates = self.network.weights.share_on_host, self.optimizer.updates
        state = {"updates": torch.tensor(updates)} if self.ranks.rank == 0 else {}
        for kind in MOMENTS:
            state |= share(self.optimizer.shards(kind), f"{kind}/")
        return Snapshot(share(self.optimizer.shards("master")), state)

    def restore(self, checkpoint: Path) -> None:
        self.optimizer.load(DcpFolder(checkpoint / "weights"), "master")
        self.optimizer.copy_to_model()
        state, updates = DcpFolder(checkpoint / "optimizer"), torch.tensor(0)
        for kind in MOMENTS:
            self.optimizer.load(state, kind, f"{kind}/")
        state.read_into({"updates": updates})
        self.optimizer.updates = int(updates)

    def _passes(self, trees: Sequence[Tree]) -> list[_Pass]:
        passes, ranks = [], self._split.context_parallel
        for batch in self._packer.microbatches(trees, self.microbatch_tokens):
            completions = completions_in(batch)
            owners = np.repeat(np.arange(len(completions)) % ranks, [len(c.ids) for c in completions] or 0)
            own = completions[self._context_rank :: ranks]
            passes.append(_Pass(batch, own, np.flatnonzero(owners == self._context_rank) if own else np.zeros(1, int)))
        return passes

    @torch.no_grad()
    def _logprobs(self, network: Network, passes: list[_Pass]) -> list[TokenLogprobs]:
        def finish(at: int, hidden: torch.Tensor) -> tuple[torch.Tensor, TokenLogprobs]:
            head, ids = self._heads[network], completion_ids(passes[at].own or _IDLE, self._device)
            chunks = head.chunks(len(ids), self.microbatch_tokens)
            return hidden.new_zeros(()), chunked_logprobs(head.logprobs, chunks, hidden, ids)

        return self._run(network, passes, finish, forward_only=True)

    def _loss(
        self,
        hidden: torch.Tensor,
        completions: list[Completion],
        objective: Objective,
        old: Logprobs | None,
        reference: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Backpropagates the output layer in chunks. Returns a surrogate loss with the same gradient, and logprobs."""
        head, ids = self._heads[self.network], completion_ids(completions, self._device)
        targets = token_targets(completions, objective, old, reference, self._device)
        chunks = head.chunks(len(ids), self.microbatch_tokens)
        gradient, logprobs, sums = backward_through_head(
            head.logprobs, chunks, hidden, ids, targets, self._algorithm, self._custom.loss
        )
        if self._reports:
            self.stats.sums += sums
        return (hidden * gradient).sum(), logprobs

    def _run(self, network: Network, passes: list[_Pass], finish: _Finish, *, forward_only: bool) -> list[Any]:
        """Megatron's schedule over the passes. On the last stage, returns what `finish` kept of each."""

        def forward(numbers: Iterator[int], _model: object) -> tuple[torch.Tensor, Callable[..., Any]]:
            at = next(numbers)
            rows = self._packer.rows(passes[at].trees or IDLE.trees, self.microbatch_tokens)
            order = self._token_order(len(rows.positions))
            own = order.chunk(self._split.context_parallel)[self._context_rank]
            layout = TrainingPass(
                trees=rows.trees, experts=self._experts(rows, own) if network is self.network else None
            )

            def loss(output: torch.Tensor) -> tuple[torch.Tensor, int, Any]:
                start, kept = finish(at, self._predicting(output, rows, order, passes[at]))
                return start, 0, kept

            arguments = {"attention_mask": None, "packed_seq_params": layout}
            shown = rows.shown(self._processor) if network.module.pre_process else []
            return network.hidden_states(rows.ids[:, own], rows.positions[own], shown, own[None], **arguments), loss

        if not passes:
            return []
        kept: list[Any] = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(range(len(passes))),
            model=network.module,
            num_microbatches=len(passes),
            seq_length=self.microbatch_tokens,  # Unused, as the stages tell each other their shapes.
            micro_batch_size=1,
            forward_only=forward_only,
        )
        return kept

    def _experts(self, rows: Rows, own: torch.Tensor) -> torch.Tensor | None:
        if self._split.splits_sequence:
            own = own.chunk(self._split.tensor_parallel)[parallel_state.get_tensor_model_parallel_rank()]
        return None if (experts := rows.experts()) is None else experts[own]

    def _token_order(self, length: int) -> torch.Tensor:
        """Token indices ordered by context-parallel rank. Megatron gives each rank one chunk from each end."""
        ranks, tokens = self._split.context_parallel, torch.arange(length, device=self._device)
        pieces = tokens.chunk(2 * ranks)
        return torch.cat([pieces[at] for rank in range(ranks) for at in (rank, -1 - rank)]) if ranks > 1 else tokens

    def _predicting(self, hidden: torch.Tensor, rows: Rows, order: torch.Tensor, one: _Pass) -> torch.Tensor:
        """The states that predict this rank's completions. The backward pass sums what the ranks find for them."""
        if self._split.splits_sequence:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        context = parallel_state.get_context_parallel_group()
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=context)
        predictors = rows.predictors[torch.from_numpy(one.own_tokens).to(self._device)]
        return hidden[:, 0].index_select(0, order.argsort()[predictors])
