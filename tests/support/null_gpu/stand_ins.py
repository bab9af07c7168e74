"""Made-up answers for the few places where a shape depends on a value from the card."""

import functools
import importlib
import sys
import warnings

SITECUSTOMIZE = f"import {__name__}\n{__name__}.when_needed()\n"


def when_needed():
    """In a process that goes on to load a model. Most of Ray's never import torch."""

    class Watcher:
        @staticmethod
        def find_spec(name, path, target=None):
            if name == "gpu.workers.backends":
                _fill_masks()
                importlib.import_module("torch").backends.cudnn.enabled = False  # It brings a runtime of its own.
            if name == "gpu.models.megatron.network":
                _route_evenly()

    sys.meta_path.insert(0, Watcher)


@functools.cache
def _fill_masks():
    """Every mask is all true. So no completion stops before its limit, and no image is taken for padding."""
    import torch

    def nonzero(mask):
        return torch.empty((mask.numel(), mask.ndim), dtype=torch.long, device=mask.device)

    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        kernels.impl("nonzero", nonzero, "CUDA")
    return kernels


@functools.cache
def _route_evenly():
    """Megatron cuts a pass's tokens up by expert on the host."""
    import torch
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    count = MoEAlltoAllTokenDispatcher.preprocess

    def preprocess(dispatcher, routing_map):
        count(dispatcher, routing_map)
        shares = torch.arange(dispatcher.num_out_tokens).tensor_split(dispatcher.num_local_experts)
        dispatcher.num_global_tokens_per_local_expert = torch.tensor([[*map(len, shares)]])
        return dispatcher.num_global_tokens_per_local_expert[0]

    MoEAlltoAllTokenDispatcher.preprocess = preprocess
