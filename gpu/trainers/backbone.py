"""Runs a transformers model up to its last hidden states, and from those to its logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from gpu.models.delta_net import accept_trees, delta_net_layers
from gpu.models.transformers_model import attention, decoder_layers, layers_in, without_head
from gpu.models.vision import seeing
from gpu.trainers import tree_attention
from gpu.trainers.rows import Rows
from gpu.trainers.sharding import ShardedModel
from grpo.data.images.processor import processor_of
from grpo.errors import BadInput, UnsoundStep
from grpo.planning.plan import Plan


class Backbone:
    def __init__(self, sharded: ShardedModel, folder: Path, plan: Plan) -> None:
        self._processor = partial(processor_of, folder, plan.recipe.data.processor_args)
        self._sharded, self._model, config = sharded, sharded.model, sharded.model.config.get_text_config()
        self._body, self._output = without_head(self._model), self._model.get_output_embeddings()
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)
        with torch.no_grad():  # Done before `torch.compile`, so that this check triggers no compilation.
            sharded.run(self._require_same_logits)
        sharded.end_pass()
        accept_trees(self._model)
        self._recurrent_layers = len(delta_net_layers(self._model))
        layers = layers_in(self._model)
        if plan.recipe.trainer.activation_checkpointing and not layers:
            raise BadInput(f"`trainer.activation_checkpointing` is not possible with {plan.architecture.name}.")
        # Not a tower's layers, whose shapes vary with the images.
        for layer in decoder_layers(self._model) if plan.compiles_layers else ():
            layer.forward = torch.compile(layer.forward, dynamic=False)
        for layer in layers if plan.fit.activation_checkpointing else ():
            layer.forward = partial(_recomputed, layer.forward)

    @contextmanager
    def hidden_states(self, rows: Rows) -> Iterator[torch.Tensor]:
        """Yields the hidden state that predicts each completion token. Run the backward pass inside the block."""
        with nullcontext() if rows.trees is None else attention(self._model, tree_attention.IMPLEMENTATION):
            yield self._sharded.run(partial(self._forward, rows))
        self._sharded.end_pass()

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._output(hidden)
        if self._scale != 1.0:
            logits = logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    def _forward(self, rows: Rows) -> torch.Tensor:
        layout = {} if rows.trees is None else {"position_ids": rows.positions[None], "trees": rows.trees}
        recurrence = rows.trees.recurrence if rows.trees else None
        due = recurrence.calls + 2 * self._recurrent_layers if recurrence else 0
        with seeing(self._model, rows.shown(self._processor)):
            output = self._body(input_ids=rows.ids, use_cache=False, **layout)
        if recurrence and recurrence.calls != due:
            name = type(self._model).__name__
            raise UnsoundStep(
                f"A recurrent layer of {name} ignored where sequences end, in this release of transformers."
            )
        hidden: torch.Tensor = output.last_hidden_state.flatten(0, 1).index_select(0, rows.predictors)
        return hidden

    def _require_same_logits(self) -> torch.Tensor:
        model = self._model
        ids = torch.arange(1, 5, device=model.device)[None]
        hidden, theirs = (
            self._body(input_ids=ids, use_cache=False).last_hidden_state,
            model(input_ids=ids, use_cache=False).logits.float(),
        )
        ours = self.logits(hidden).float() if hidden.shape[-1] == self._output.weight.shape[1] else None
        if ours is None or (ours - theirs).norm() > 0.02 * theirs.norm():
            raise BadInput(f"{type(model).__name__} changes its logits in a way that the trainer does not know.")
        return ours


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # transformers' gradient checkpointing works only in training mode, which would turn dropout on.
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
