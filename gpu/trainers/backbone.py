"""Runs a transformers model up to its last hidden states, micro-batch by micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from gpu.models import attention
from gpu.trainers import tree_attention
from gpu.trainers.sharding import ShardedModel
from grpo.errors import BadInput
from grpo.packing import Tree, fill_microbatches, pack
from grpo.plan import Plan

# Compiled code is made for one length. With a few lengths to choose from, there is little padding and little compiling.
_COMPILED_LENGTHS = 4
_FLEX_BLOCK = 128


class Backbone:
    def __init__(self, sharded: ShardedModel, plan: Plan) -> None:
        self._sharded, model = sharded, sharded.model
        self._model, self._as_trees = model, plan.architecture.unusual_attention is None
        self._flex = plan.device == "cuda"
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if plan.recipe.trainer.activation_checkpointing and not layers:
            raise BadInput(f"`trainer.activation_checkpointing` is not possible with {plan.architecture.name}.")
        # Past this limit torch stops compiling, and flex attention then needs memory for every pair of tokens.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
        for layer in layers:
            if plan.compiles_layers:
                layer.forward = torch.compile(layer.forward, dynamic=False)
            if plan.recipe.trainer.activation_checkpointing:
                layer.forward = partial(_recomputed, layer.forward)

    def microbatches(self, trees: Sequence[Tree], budget: int) -> Iterator[list[Tree]]:
        return fill_microbatches(trees, budget) if self._as_trees else _padded_microbatches(trees, budget)

    @contextmanager
    def hidden_states(self, trees: Sequence[Tree], budget: int) -> Iterator[torch.Tensor]:
        """A row for each completion token: the state that predicts it. The backward pass belongs inside the block."""
        compute = partial(self._of_trees, trees, budget) if self._as_trees else partial(self._of_sequences, trees)
        with attention(self._model, tree_attention.IMPLEMENTATION) if self._as_trees else nullcontext():
            yield self._sharded.run(compute)
        self._sharded.end_pass()

    def _of_trees(self, trees: Sequence[Tree], budget: int) -> torch.Tensor:
        packed, length = pack(trees), sum(tree.tokens for tree in trees)
        layout: Any
        if self._flex:
            length = _round_up(length, _round_up(budget, _COMPILED_LENGTHS * _FLEX_BLOCK) // _COMPILED_LENGTHS)
            layout = tree_attention.block_mask_of(packed.shapes, length, self._model.device)
        else:
            layout = tree_attention.runs_of(packed.shapes, self._model.dtype)
        ids, positions = (
            self._tensor(np.pad(row, (0, length - len(row))))[None] for row in (packed.ids, packed.positions)
        )
        output = self._model.base_model(input_ids=ids, position_ids=positions, use_cache=False, trees=layout)
        hidden: torch.Tensor = output.last_hidden_state[0].index_select(0, self._tensor(packed.predictors))
        return hidden

    def _of_sequences(self, sequences: Sequence[Tree]) -> torch.Tensor:
        # Padding comes last, where a causal model cannot see it.
        width, rows = max(sequence.tokens for sequence in sequences), [pack([sequence]) for sequence in sequences]
        ids = self._tensor(np.stack([np.pad(row.ids, (0, width - len(row.ids))) for row in rows]))
        predictors = self._tensor(np.concatenate([at * width + row.predictors for at, row in enumerate(rows)]))
        output = self._model.base_model(input_ids=ids, use_cache=False)
        hidden: torch.Tensor = output.last_hidden_state.flatten(0, 1).index_select(0, predictors)
        return hidden

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self._model.device)


def _padded_microbatches(trees: Sequence[Tree], budget: int) -> Iterator[list[Tree]]:
    sequences = [Tree(tree.prompt_ids, (branch,)) for tree in trees for branch in tree.branches]
    sequences.sort(key=lambda sequence: -sequence.tokens)
    while sequences:
        rows = max(budget // sequences[0].tokens, 1)
        yield sequences[:rows]
        sequences = sequences[rows:]


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # transformers' own switch works only in training mode, which would bring dropout back.
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
