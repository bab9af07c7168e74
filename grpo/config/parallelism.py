"""How the `megatron` trainer splits a model over its workers."""

import math
from typing import Any

from grpo.config.settings import Count, Settings, Text


class Megatron(Settings):
    tensor_parallel: Count = 1
    """Workers that split each layer's matrices."""
    sequence_parallel: bool | None = None
    """Tensor-parallel workers also split the sequence in norms and residuals. Unset: on if `tensor_parallel` > 1."""
    pipeline_parallel: Count = 1
    """Stages that split the layers. The first and last get fewer if they do not divide evenly."""
    context_parallel: Count = 1
    """Workers that split the tokens of each pass."""
    expert_parallel: Count = 1
    """Workers of a stage that split the experts."""
    freeze_router: bool = False
    """Leave the routers of a MoE model as they are."""
    gdn_kernel_backend: Text | None = None
    """The Gated DeltaNet kernels, by megatron-core's name for them. Unset: its default."""
    overrides: dict[str, Any] = {}
    """Further fields of Megatron's `TransformerConfig`, checked against the installed version."""

    @property
    def replica_size(self) -> int:
        """Workers that train on the same groups."""
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    @property
    def neighbours(self) -> int:
        """How many consecutive ranks communicate at every layer."""
        return math.lcm(self.tensor_parallel * self.context_parallel, self.expert_parallel)

    @property
    def splits_sequence(self) -> bool:
        return self.tensor_parallel > 1 and self.sequence_parallel is not False

    def replica_of(self, rank: int, workers: int) -> int:
        """Megatron counts through tensor, context, data and pipeline ranks, in that order."""
        return rank // (self.tensor_parallel * self.context_parallel) % (workers // self.replica_size)
