"""Fast bfloat16 linear layers for CPUs. All code paths multiply the same values and accumulate in fp32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import linear

# Below this many rows, upcasting the weights to fp32 costs more than the faster kernel saves.
_FEW_ROWS = 128


class CpuLinear(torch.nn.Linear):
    widens: bool
    packed: torch.Tensor | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.product(input, self.bias)

    def product(self, input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """For a 2-D `input`, `bias` may be 2-D too, with a row for each input row."""
        output: torch.Tensor
        if self.packed is None or (self.widens and input.shape[:-1].numel() >= _FEW_ROWS):
            # With a strided input, torch would round the product before it adds the bias.
            output = (_Widened.apply if self.widens else linear)(input.contiguous(), self.weight, bias)
        elif bias is not None and bias.ndim > 1:
            output = torch.ops.mkldnn._linear_pointwise.binary(input, bias, self.packed, None, "add")
        else:
            output = torch.ops.mkldnn._linear_pointwise(input, self.packed, bias, "none", [], "")
        return output


class _Widened(torch.autograd.Function):
    """Computes in fp32, but saves the bfloat16 tensors for backward. Autograd would save the fp32 copies."""

    @staticmethod
    def forward(context: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        context.save_for_backward(input, weight)
        context.bias_shape = None if bias is None else bias.shape
        return linear(input.float(), weight.float(), None if bias is None else bias.float()).bfloat16()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (input, weight), (of_input, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        rows = gradients[0].flatten(0, -2).float()
        return (
            (rows @ weight.float()).bfloat16().view(input.shape) if of_input else None,
            (rows.T @ input.flatten(0, -2).float()).bfloat16() if of_weight else None,
            rows.sum_to_size(context.bias_shape).bfloat16() if of_bias else None,
        )


def use_cpu_kernels(model: torch.nn.Module, has_fast_bfloat16: bool) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.bfloat16:
            module.__class__ = CpuLinear
            module.widens = not has_fast_bfloat16  # type: ignore[assignment]


@contextmanager
def packed_weights(model: torch.nn.Module) -> Iterator[None]:
    """Prepacks the weights for inference. oneDNN would otherwise reorder each weight at every use."""
    can_pack = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    layers = [module for module in model.modules() if can_pack and isinstance(module, CpuLinear)]
    try:
        for layer in layers:
            layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None)
        yield
    finally:
        for layer in layers:
            layer.packed = None
