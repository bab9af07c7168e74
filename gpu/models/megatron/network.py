"""A rank's part of a model on megatron-core."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.tensor_parallel import CheckpointWithoutOutput
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from checkpoints.rounding import compute_copy
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import empty_model, tensors_in_use
from gpu.models.megatron.acceptance import require_accepted
from gpu.models.megatron.config import transformer_config
from gpu.models.megatron.families import TOWER, Blueprint
from gpu.models.megatron.layers import stage_layers
from gpu.models.megatron.routers import attach_routers
from gpu.models.megatron.tower import tower_of, with_images
from gpu.models.megatron.weights import Weights
from gpu.models.vision import Shown
from gpu.workers.ranks import TIMEOUT, Ranks, backend_for
from grpo.config.parallelism import Megatron
from grpo.planning.plan import Plan


class Network:
    def __init__(self, folder: Path, plan: Plan, split: Megatron, ranks: Ranks) -> None:
        theirs, text_alone = empty_model(folder), plan.architecture.trains_on_text_alone
        trained = tensors_in_use(folder, text_alone=text_alone)
        require_accepted(folder, plan, trained, is_worker=True)
        _form_groups(split, plan.device)
        torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN attention builds a plan for each new shape.
        blueprint, self.device = Blueprint(theirs.config, trained), torch.device(plan.device)
        self.config = transformer_config(blueprint, plan, split)
        self.is_last = parallel_state.is_pipeline_last_stage()
        self.module = GPTModel(
            self.config,
            stage_layers(self.config, blueprint),
            blueprint.config.vocab_size,
            blueprint.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=self.is_last,
            share_embeddings_and_output_weights=blueprint.is_tied,
            position_embedding_type="none",
        )
        # Taken from transformers, so that every kind of RoPE scaling matches the original model exactly.
        self._frequencies = type(theirs.get_decoder().rotary_emb)(blueprint.config).inv_freq.to(self.device)
        if self.module.pre_process and not text_alone:
            self.module.add_module(TOWER, tower_of(theirs, self.config, freeze_vision=plan.recipe.model.freeze_vision))
        self.module.to(self.device)
        replays = plan.recipe.rollout.router_replay
        self.routers = attach_routers(self.module.decoder.layers, blueprint, self.device) if replays else None
        self.parameters = {self._name_in_whole(name): p for name, p in self.module.named_parameters()}
        self.weights = Weights(blueprint, trained, self.parameters, ranks)
        for name, values in self.weights.read(SafetensorsFolder(folder), self.parameters):
            parameter = self.parameters[name].detach()
            parameter.copy_(compute_copy(values, parameter.dtype, "unbiased") if plan.narrows_files else values)

    def hidden_states(
        self,
        ids: torch.Tensor,
        positions: torch.Tensor,
        shown: Sequence[Shown] = (),
        places: torch.Tensor | None = None,
        **arguments: Any,
    ) -> torch.Tensor:
        """This stage's output for rows x tokens of `ids`, as tokens x rows x width. The rows share `positions`.

        If `ids` are only some of the pass's tokens, `places` says which.
        """
        angles = torch.outer(positions.float(), self._frequencies).repeat(1, 2)[:, None, None]
        embedded = self.module.embedding(ids, None) if self.module.pre_process else None
        if shown and embedded is not None:
            places = torch.arange(ids.numel(), device=self.device).view_as(ids) if places is None else places
            embedded = with_images(embedded, self.module.get_submodule(TOWER), shown, places)
        hidden: torch.Tensor = self.module.decoder(embedded, rotary_pos_emb=angles, **arguments)
        return hidden

    def own_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """The logits of this rank's shard of the vocabulary."""
        is_tied = self.module.share_embeddings_and_output_weights
        weight = self.module.shared_embedding_or_output_weight() if is_tied else self.module.output_layer.weight
        return torch.nn.functional.linear(hidden, weight)

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Switches to eval mode without sequence parallelism, which cannot split a single new token."""
        switches = [
            (owner, name)
            for owner in (self.config, *self.module.modules())
            for name in ("sequence_parallel", "reduce_scatter_embeddings")
            if getattr(owner, name, False) is True
        ]
        for owner, name in switches:
            setattr(owner, name, False)
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.module.train()
            for owner, name in switches:
                setattr(owner, name, True)

    def forget_pass(self) -> None:
        """Clears the tensors that layers hold during a pass. After a failed pass, they keep its activations alive."""
        for layer in self.module.decoder.layers:
            layer.attn_norm_manager = layer.mlp_norm_manager = None
            if dispatcher := getattr(layer.mlp, "token_dispatcher", None):
                dispatcher.probs = None
        for module in self.module.modules():  # With `recompute_modules`.
            for name in [name for name, value in vars(module).items() if isinstance(value, CheckpointWithoutOutput)]:
                setattr(module, name, None)

    def _name_in_whole(self, name: str) -> str:
        """Turns this rank's local layer and expert indices into global ones."""
        layers, experts = self.module.decoder.layers, self.config.num_moe_experts or 0
        earlier = parallel_state.get_expert_model_parallel_rank() * experts // self.config.expert_model_parallel_size
        name = re.sub(r"(?<=^decoder\.layers\.)\d+", lambda at: str(layers[int(at[0])].layer_number - 1), name)
        return re.sub(r"(?<=\.local_experts\.)\d+", lambda at: str(earlier + int(at[0])), name)


def _form_groups(split: Megatron, device: str) -> None:
    if not dist.is_initialized():
        dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=split.tensor_parallel,
            pipeline_model_parallel_size=split.pipeline_parallel,
            context_parallel_size=split.context_parallel,
            expert_model_parallel_size=split.expert_parallel,
            expert_tensor_parallel_size=1,
            distributed_timeout_minutes=int(TIMEOUT.total_seconds() // 60),
            create_gloo_process_groups=False,
        )
        model_parallel_cuda_manual_seed(0)  # Nothing is random, but Megatron's layers fork these RNG states.
