"""Asks transformers how it renames and fuses a checkpoint's tensors. All use of those internals is here."""

from collections.abc import Collection, Mapping

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion


class Conversions:
    def __init__(self, model: PreTrainedModel, stored: Collection[str]) -> None:
        self._model, prefix, own = model, model.base_model_prefix, model.state_dict()
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self.unchanged: dict[str, str] = {}
        """From a parameter or buffer to the stored tensor that it is loaded from as it is."""
        for name in stored:
            target, converter = rename_source_key(name, self._renamings, converters, prefix, own)
            if target not in own and name in own:
                target, converter = name, None
            if target in own and not converter:
                self.unchanged[target] = name
        self._stored = {self._canonical(name): name for name in stored}

    def reverted(self, parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Takes fused parameters apart, and names the pieces as the files do."""
        pieces = revert_weight_conversion(self._model, dict(parameters))
        return {self._stored.get(self._canonical(name), name): piece for name, piece in pieces.items()}

    def _canonical(self, name: str) -> str:
        """The same for all spellings that transformers accepts, such as an older release's or a bare backbone's."""
        renamed: str = rename_source_key(name, self._renamings, [])[0]
        return renamed.removeprefix(f"{self._model.base_model_prefix}.")


def kept_in_float32(model: PreTrainedModel, dtype: torch.dtype) -> Collection[str]:
    """Patterns for the tensors that transformers loads in fp32 when the rest is in `dtype`."""
    patterns: Collection[str] = model._get_dtype_plan(dtype)
    return patterns
