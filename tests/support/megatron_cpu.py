"""Runs the real megatron-core on a CPU over gloo, by giving it the CPU wherever it asks for CUDA.

The changes to torch cannot be undone, so they are made only in processes that go on to use the megatron backend.
"""

import contextlib
import functools
import importlib
import sys

SITECUSTOMIZE = f"import {__name__}\n{__name__}.when_needed()\n"


def when_needed():
    class Watcher:
        @staticmethod
        def find_spec(name, path, target=None):
            if name == "gpu.models.megatron.config":
                apply()

    sys.meta_path.insert(0, Watcher)


@functools.cache
def apply():
    import torch

    with torch.device("meta"):  # torch lists its constructors on first use, and must find its own there.
        torch.empty(0)
    _place_on_cpu(torch)
    _fake_streams_and_generators(torch)
    _stand_in_for_fla(torch)
    exchange = torch.distributed.all_to_all_single

    def with_plain_sizes(output, source, output_split_sizes=None, input_split_sizes=None, **options):
        sizes = [None if given is None else list(map(int, given)) for given in (output_split_sizes, input_split_sizes)]
        return exchange(output, source, *sizes, **options)

    torch.distributed.all_to_all_single = with_plain_sizes


def _place_on_cpu(torch):
    def redirected(function):
        def call(*arguments, pin_memory=None, **options):
            if str(options.get("device")).startswith("cuda"):
                options["device"] = "cpu"
            return function(*arguments, **options)

        return call

    for name in ("tensor", "empty", "empty_like", "zeros", "ones", "full", "arange"):
        setattr(torch, name, redirected(getattr(torch, name)))
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    # Its optimizer goes by type names such as torch.cuda.FloatTensor.
    cast = torch.Tensor.type
    torch.Tensor.type = lambda tensor, *to, **options: (
        cast(tensor, *to, **options) if to or options else cast(tensor).replace("torch.", "torch.cuda.")
    )


class _Nothing:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return _Nothing


def _fake_streams_and_generators(torch):
    cuda, random = torch.cuda, importlib.import_module("megatron.core.tensor_parallel.random")
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.synchronize = _Nothing
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.is_current_stream_capturing = lambda: False
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)


def _stand_in_for_fla(torch):
    """flash-linear-attention has only Triton kernels."""
    from megatron.core.ssm.gated_delta_net import common, gdn

    def convolution(x, weight, **_):
        padded = torch.nn.functional.pad(x.transpose(1, 2), (weight.shape[1] - 1, 0))
        mixed = torch.nn.functional.conv1d(padded, weight[:, None], groups=len(weight))
        return torch.nn.functional.silu(mixed).transpose(1, 2), None

    common.HAVE_FLA, common.l2norm = True, common.torch_l2norm
    gdn.causal_conv1d = convolution
    gdn.chunk_gated_delta_rule = functools.partial(gdn.torch_chunk_gated_delta_rule)
