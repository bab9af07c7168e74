"""Records which experts a model's routers choose, and makes them take given ones instead.

A router is stopped at its top-k. It weighs the given experts by its own scores, so the gradient still reaches it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from gpu.models.transformers_model import decoder_layers
from grpo.errors import BadInput


class Routers:
    def __init__(self, layers: int, choices: int, device: torch.device) -> None:
        """`layers` counts those with experts, in all pipeline stages."""
        self.layers, self.choices = layers, choices
        self.given: torch.Tensor | None = None
        """Tokens x layers x choices, with -1 where the router decides."""
        self._recorded: dict[int, torch.Tensor] | None = None
        self._counts = torch.zeros(2, dtype=torch.long, device=device)

    def choose(self, layer: int, scores: torch.Tensor, own: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """In place of a top-k over tokens x experts, which has found `own`."""
        chosen = own
        if self.given is not None:
            given = self.given[:, layer].long()
            is_given, differs = given[:, 0] >= 0, (given.sort().values != own.sort().values).any(1)
            self._counts += torch.stack([(differs & is_given).sum(), is_given.sum()])
            chosen = torch.where(is_given[:, None], given, own)
        if self._recorded is not None:
            self._recorded[layer] = chosen
        return scores.gather(1, chosen), chosen

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.given, self._recorded = None, {}
        try:
            yield
        finally:
            self._recorded = None

    @contextmanager
    def replaying(self, given: torch.Tensor | None) -> Iterator[None]:
        self.given = given
        try:
            yield
        finally:
            self.given = None

    def latest(self, tokens: int) -> torch.Tensor:
        """The last pass's choices, as tokens x layers x choices. The layers of other pipeline stages have -1."""
        assert self._recorded is not None
        absent = self._counts.new_full((tokens, self.choices), -1)
        return torch.stack([self._recorded.get(layer, absent) for layer in range(self.layers)], 1).int()

    def take_counts(self) -> torch.Tensor:
        """Since the last call: how often a router would have chosen otherwise, and how often it was told."""
        counts, self._counts = self._counts, torch.zeros_like(self._counts)
        return counts.cpu()


def experts_per_token(config: Any) -> int:
    return int(getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0)


def expert_layers(model: PreTrainedModel) -> list[int]:
    return [at for at, layer in enumerate(decoder_layers(model)) if _blocks(layer)]


def routers_of(model: PreTrainedModel) -> Routers:
    """A trainer and a generator that share the model get the same."""
    if "_routers" not in vars(model):
        config, blocks = model.config.get_text_config(), [b for layer in decoder_layers(model) for b in _blocks(layer)]
        choices = experts_per_token(config)
        vars(model)["_routers"] = routers = Routers(len(blocks), choices, model.device)
        for layer, block in enumerate(blocks):
            chooser, experts = _chooser(block), getattr(block.experts, "num_experts", 0)
            chooser.forward = partial(_intercepted, chooser.forward, partial(routers.choose, layer), experts, choices)
    found: Routers = vars(model)["_routers"]
    return found


def require_replayable(model: PreTrainedModel) -> None:
    """Tries each router of a model without weights, which is of no use afterwards."""
    name, blocks = type(model).__name__, [block for layer in decoder_layers(model) for block in _blocks(layer)]
    if not blocks:
        raise BadInput(f"`rollout.router_replay` is for a model with experts, and {name} has none.")
    routers, hidden = routers_of(model), torch.empty((2, model.config.get_text_config().hidden_size), device="meta")
    with routers.recording(), suppress(RuntimeError):
        for block in blocks:
            block.experts.forward = lambda hidden_states, *_, **__: hidden_states
            _chooser(block)(hidden[None] if _chooser(block) is block else hidden)
        if len(routers._recorded or ()) == len(blocks) == len(expert_layers(model)):
            return
    raise BadInput(f"`rollout.router_replay` is not possible with {name}, whose router does not choose by top-k.")


def _blocks(layer: torch.nn.Module) -> list[Any]:
    return [module for module in layer.modules() if "experts" in module._modules]


def _chooser(block: Any) -> Any:
    """The module that holds the top-k. In Gemma 4 the block is the whole layer, and its router does."""
    return block.router if hasattr(block, "self_attn") else block


def _intercepted(
    forward: Any, choose: Callable[..., Any], experts: int, choices: int, *args: Any, **options: Any
) -> Any:
    with _AtTopK(choose, experts, choices):
        return forward(*args, **options)


class _AtTopK(TorchFunctionMode):
    def __init__(self, choose: Callable[..., Any], experts: int, choices: int) -> None:
        self._choose, self._experts, self._choices = choose, experts, choices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        result = function(*args, **options or {})
        # DeepSeek first takes a top-k of other shapes, among groups of experts.
        is_over_experts = function in (torch.topk, torch.Tensor.topk) and args[0].shape[1:] == (self._experts,)
        if is_over_experts and result.indices.shape[1] == self._choices:
            return torch.return_types.topk(self._choose(args[0], result.indices))
        return result
