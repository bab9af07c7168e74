"""Router replay in Megatron's layers, through the place that its routers keep for that."""

from collections.abc import Callable
from typing import Any

import torch

from gpu.models.megatron.families import Blueprint
from gpu.models.routers import Routers


class _Replay:
    def __init__(self, routers: Routers, layer: int) -> None:
        self._routers, self._layer = routers, layer

    def get_replay_topk(
        self, scores: torch.Tensor, choices: int, groups: None, of_groups: None, top_k: Callable[..., Any]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._routers.choose(self._layer, scores, top_k(scores, choices)[1])


def attach_routers(layers: Any, blueprint: Blueprint, device: torch.device) -> Routers:
    routers = Routers(sum(blueprint.sparse), blueprint.config.num_experts_per_tok, device)

    # A pipeline recomputes one pass after it has begun the next, so each layer takes the experts from its own pass.
    def take_given(layer: torch.nn.Module, args: Any, options: dict[str, Any]) -> None:
        routers.given = getattr(options.get("packed_seq_params"), "experts", None)

    for layer in layers:
        if blueprint.sparse[at := layer.layer_number - 1]:
            layer.mlp.router.router_replay = _Replay(routers, sum(blueprint.sparse[:at]))
            layer.register_forward_pre_hook(take_given, with_kwargs=True)
    return routers
