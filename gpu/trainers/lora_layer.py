"""PEFT's layer, with the adapter's output added before the product is rounded.

PEFT adds it afterwards. In bfloat16 a small change then rounds back to the value that it was added to, so the trainer
would compute another model than the merged one, which generators sample from and which is published.
"""

from typing import Any

import torch
from peft.tuners import lora

from checkpoints.adapters import is_transposed
from gpu.models.cpu_linear import CpuLinear


class LoraLayer(lora.Linear):
    def forward(self, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        base: Any = self.base_layer
        rows = x.flatten(0, -2)
        # A disabled adapter takes the same code path, so that a new adapter matches the reference policy exactly.
        scale = 0.0 if self.disable_adapters else self.scaling["default"]
        change = self.lora_B["default"](self.lora_A["default"](rows) * scale)
        if isinstance(base, CpuLinear):
            output = base.product(rows, change)
        else:
            output = torch.addmm(change, rows, base.weight if is_transposed(base) else base.weight.T)
        output = output.unflatten(0, x.shape[:-1])
        return output if base.bias is None else output + base.bias
