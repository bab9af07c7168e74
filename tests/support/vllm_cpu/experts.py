"""Layers of experts. vLLM 0.26 computes them in plain torch, and later releases only with a kernel."""

import torch
from torch.nn.functional import gelu, linear, silu

from tests.support.vllm_cpu import HAS_FIRST_RUNNER

_latest = {}


def report_choices_of(model):
    """On a GPU, a layer's router reports its choices. In vLLM 0.26, the CPU's experts choose without it."""
    for layer in model.modules() if HAS_FIRST_RUNNER else ():
        if type(layer).__name__ == "MoERunner" and hasattr(layer.router, "capture_fn"):
            layer.register_forward_hook(_report)


def _report(layer, *_):
    if layer.router.capture_fn:
        layer.router.capture_fn(_latest["choices"])


def _select_experts(**options):
    weights, _latest["choices"] = _usual_selection(**options)
    return weights, _latest["choices"]


def _activated(both, kind):
    if kind == "swigluoai":
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)
    gate, up = both.chunk(2, -1)
    return up * (silu(gate) if kind == "silu" else gelu(gate, approximate="tanh" if kind == "gelu_tanh" else "none"))


def _experts(output, hidden, first, second, first_bias, second_bias, weights, choices, activation, *_):
    output.zero_()
    for expert in choices.unique().tolist():
        tokens, places = torch.where(choices == expert)
        biases = [None if bias is None else bias[expert] for bias in (first_bias, second_bias)]
        inner = _activated(linear(hidden[tokens], first[expert], biases[0]), activation)
        output[tokens] += (linear(inner, second[expert], biases[1]) * weights[tokens, places, None]).to(output.dtype)


if HAS_FIRST_RUNNER:
    from vllm.model_executor.layers.fused_moe import cpu_fused_moe

    _usual_selection, cpu_fused_moe.select_experts = cpu_fused_moe.select_experts, _select_experts
else:
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    cpu_moe.cpu_fused_moe = _experts
    cpu_moe.CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
