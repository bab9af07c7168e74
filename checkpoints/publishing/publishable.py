"""A model that can be published, wherever it comes from, and the values that it is published with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from checkpoints.model_files import ADAPTER_CONFIG
from checkpoints.rounding import compute_copy, rounded_without_bias
from checkpoints.store import Manifest
from checkpoints.tensor_files import TensorSource
from grpo.config.recipe import PublishDtype, Rounding


@dataclass(frozen=True)
class Publishable:
    origin: Path
    dtypes: dict[str, torch.dtype]
    """The tensors to publish, each with the base model's dtype."""
    sources: Sequence[TensorSource]
    """Each tensor comes from the first that has it."""
    companions: dict[str, Path]
    """Config and tokenizer files, by the names that they get."""
    card: str
    step: int | None = None
    remarks: list[str] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """Further files, or those that differ from their companion, with their text."""
    computed: dict[str, torch.dtype] = field(default_factory=dict)
    """The trained tensors, each with the dtype that the passes had it in."""
    rounding: Rounding | None = None
    """How the trainer came from the sources' values to those, if the sources are its master weights."""
    lineage: list[str] = field(default_factory=list)
    manifest: Manifest | None = None
    base: Path | None = None
    """The files of the model that the run started from, if this machine has them."""
    adapted: Path | None = None
    """The same for the model that an adapter goes on."""

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.written

    def dtypes_as(self, choice: PublishDtype) -> dict[str, torch.dtype]:
        if choice in ("auto", "source"):
            return self.dtypes | (self.computed if choice == "auto" else {})
        wanted = getattr(torch, choice)
        return {name: wanted if dtype.is_floating_point else dtype for name, dtype in self.dtypes.items()}

    def described(self, name: str) -> torch.Tensor:
        return self._source_of(name).described[name]

    def exact(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """The values that a publication in `dtype` stands for. Only fp32 can hold more than the run computed with."""
        values = torch.empty_like(self.described(name), device="cpu")
        self._source_of(name).read_into({name: values})
        if self.rounding and name in self.computed and dtype != torch.float32:
            return compute_copy(values, self.computed[name], self.rounding)
        return values

    def stored(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        values = self.exact(name, dtype)
        return values if values.dtype == dtype else rounded_without_bias(values.float(), dtype)

    def _source_of(self, name: str) -> TensorSource:
        return next(source for source in self.sources if name in source.described)
