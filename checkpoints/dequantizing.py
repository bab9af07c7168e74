"""Reads weights that were published in FP8 or MXFP4 as the ordinary tensors that they stand for."""

import json
from collections.abc import Iterator
from itertools import accumulate, groupby
from pathlib import Path

import torch
from safetensors import safe_open

from checkpoints.safetensors_index import stored_tensors
from checkpoints.tensor_files import SAFETENSORS_DTYPES
from grpo.errors import Damaged

_SHARD_BYTES = 2 * 10**9
_FP8 = ("F8_E4M3", "F8_E5M2")
_FP8_SCALES = "_scale_inv"
_MX_VALUES, _MX_SCALES = "_blocks", "_scales"
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class DequantizedFolder:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        self._stored, self._block = stored_tensors(folder), settings.get("weight_block_size")
        self.described: dict[str, torch.Tensor] = {}
        for name, tensor in self._stored.items():
            shape, dtype = tensor.shape, SAFETENSORS_DTYPES.get(tensor.dtype)
            if name.endswith((_FP8_SCALES, _MX_SCALES, "activation_scale")):
                continue
            if tensor.dtype in _FP8:
                self._require_scales(name, name + _FP8_SCALES, self._grid(shape))
                dtype = torch.float32
            elif name.endswith(_MX_VALUES) and tensor.dtype == "U8" and len(shape) == 4:
                self._require_scales(name, (name := name.removesuffix(_MX_VALUES)) + _MX_SCALES, shape[:3])
                # bfloat16 holds every such value exactly.
                shape, dtype = (shape[0], shape[2] * shape[3] * 2, shape[1]), torch.bfloat16
            elif dtype is None or dtype in (torch.int8, torch.uint8):
                raise Damaged(f"it holds {name} as {tensor.dtype}, in a quantized form that cannot be read here")
            self.described[name] = torch.empty(shape, dtype=dtype, device="meta")

    def shards(self) -> Iterator[dict[str, torch.Tensor]]:
        ends = accumulate(tensor.nbytes for tensor in self.described.values())
        for _, members in groupby(zip(self.described, ends, strict=True), lambda member: member[1] // _SHARD_BYTES):
            yield {name: self.read(name) for name, _ in members}

    def read(self, name: str) -> torch.Tensor:
        if name not in self._stored:
            experts = zip(self._raw(name + _MX_VALUES), self._raw(name + _MX_SCALES), strict=True)
            return torch.stack([_from_mxfp4(*expert).T for expert in experts])
        if self._stored[name].dtype not in _FP8:
            return self._raw(name)
        values, scales = self._raw(name).float(), self._raw(name + _FP8_SCALES)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        if not self._block:
            return values.mul_(scales.view(*values.shape[:-2], 1, 1))
        # The last block of a row or column may be smaller than the others.
        scales = scales.repeat_interleave(self._block[0], -2).repeat_interleave(self._block[1], -1)
        return values.mul_(scales[..., : values.shape[-2], : values.shape[-1]])

    def _grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a tensor's scales: one for each block, or else one for each matrix."""
        return (*shape[:-2], *(-(-size // block) for size, block in zip(shape[-2:], self._block or (), strict=False)))

    def _require_scales(self, name: str, scales: str, shape: tuple[int, ...]) -> None:
        if scales not in self._stored:
            raise Damaged(f"{name} is quantized, and its scales, {scales}, are missing")
        found = self._stored[scales].shape
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise Damaged(f"{scales} has the shape {list(found)} instead of {list(shape)}")

    def _raw(self, name: str) -> torch.Tensor:
        with safe_open(self._stored[name].file, "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor


def _from_mxfp4(blocks: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    """A byte holds two values, the first in its low half. Each block has a power of two as its scale."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    values = torch.cat([_E2M1, -_E2M1])[codes.int()]
    return torch.ldexp(values, exponents[..., None].int() - 127).flatten(-2).bfloat16()
