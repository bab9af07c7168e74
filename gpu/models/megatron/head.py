"""Vocabulary-parallel log-probabilities. Tensor-parallel ranks exchange only a few numbers a token."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from gpu.trainers.head import Head


class ShardedHead(Head):
    def _picked(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logits, width = _below_zero(logits), logits.shape[-1]
        own = ids - width * parallel_state.get_tensor_model_parallel_rank()
        picked = logits.gather(1, own.clamp(0, width - 1)[:, None])[:, 0].where((own >= 0) & (own < width), 0)
        sums = tensor_parallel.reduce_from_tensor_model_parallel_region(torch.stack([picked, logits.exp().sum(-1)]))
        result: torch.Tensor = sums[0] - sums[1].log()
        return result

    def _entropy(self, logits: torch.Tensor) -> torch.Tensor:
        weights = (logits := _below_zero(logits)).exp()
        own = torch.stack([weights.sum(-1), (weights * logits).sum(-1)])
        sums = tensor_parallel.reduce_from_tensor_model_parallel_region(own)
        result: torch.Tensor = sums[0].log() - sums[1] / sums[0]
        return result

    def _kept(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Gathers the full logits, which only top-p and top-k need. No gradient flows through the mask."""
        kept = super()._kept(tensor_parallel.gather_from_tensor_model_parallel_region(logits), ids)
        return kept.split(logits.shape[-1], dim=-1)[parallel_state.get_tensor_model_parallel_rank()]


def _below_zero(logits: torch.Tensor) -> torch.Tensor:
    """Minus each token's largest logit on any rank, so that exp() cannot overflow."""
    top = logits.detach().amax(-1)
    dist.all_reduce(top, dist.ReduceOp.MAX, parallel_state.get_tensor_model_parallel_group())
    return logits - top[:, None]
