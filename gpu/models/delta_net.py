"""Takes packed trees through transformers' Gated DeltaNet layers. All use of those layers' internals is here.

Only two functions in such a layer look at other tokens: a short convolution, and the delta rule. The layer finds them
in its own Python module and passes them its keyword arguments, so they are wrapped there.
"""

import sys
from functools import partial
from typing import Any

import torch

_CONVOLUTION, _DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


def delta_net_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    named = (module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet"))
    return [module for module in named if {_CONVOLUTION, _DELTA_RULE} <= _namespace(module).keys()]


def accept_trees(model: torch.nn.Module) -> None:
    """A pass that is given no `trees` stays as it was."""
    for namespace in map(_namespace, delta_net_layers(model)):
        for name, wrapper in ((_CONVOLUTION, _convolution), (_DELTA_RULE, _delta_rule)):
            if getattr(namespace[name], "func", None) is not wrapper:
                namespace[name] = partial(wrapper, namespace[name])


def _namespace(layer: torch.nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(layer).__module__])


def _convolution(
    usual: Any, mixed: torch.Tensor, weight: torch.Tensor, *rest: Any, trees: Any = None, **options: Any
) -> Any:
    """`mixed` is rows x channels x tokens."""
    if trees is None:
        return usual(mixed, weight, *rest, **options)
    extended, own = trees.recurrence.with_context(mixed.mT, weight.shape[-1] - 1)
    return usual(extended.mT, weight, *rest, **options).mT.index_select(1, own).mT


def _delta_rule(usual: Any, *tensors: torch.Tensor, trees: Any = None, **options: Any) -> Any:
    if trees is None:
        return usual(*tensors, **options)
    return trees.recurrence.scan(partial(usual, **options), *tensors, options["g"], options["beta"]), None
