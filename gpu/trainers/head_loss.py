"""Takes the loss through the output layer, a chunk of tokens at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from grpo.algorithm.custom import CustomLoss
from grpo.algorithm.loss import TokenLogprobs, TokenTargets, summed_loss
from grpo.algorithm.rollouts import Completion
from grpo.algorithm.settings import Algorithm

HeadFunction = Callable[[torch.Tensor, torch.Tensor], TokenLogprobs]


def completion_ids(completions: Sequence[Completion], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate([c.ids for c in completions])).to(device).long()


@torch.no_grad()
def chunked_logprobs(
    head: HeadFunction, chunks: Sequence[slice], hidden: torch.Tensor, ids: torch.Tensor
) -> TokenLogprobs:
    columns = zip(*(head(hidden[at], ids[at]) for at in chunks), strict=True)
    return TokenLogprobs(*(torch.cat(column) for column in columns if column[0] is not None))


def backward_through_head(
    head: HeadFunction,
    chunks: Sequence[slice],
    hidden: torch.Tensor,
    ids: torch.Tensor,
    targets: TokenTargets,
    algorithm: Algorithm,
    custom: CustomLoss | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the gradient of `hidden`, the log-probabilities, and the sums of `summed_loss`."""
    gradients, found, sums, slopes = [], [], [], []
    if custom or targets.needs_whole_completions(algorithm):
        # Chunks cut through completions. So the loss is differentiated first, and each chunk then gets its part.
        leaves = [
            values.requires_grad_() for values in chunked_logprobs(head, chunks, hidden, ids) if values is not None
        ]
        loss, whole_sums = summed_loss(TokenLogprobs(*leaves), targets.knowing(leaves[0].detach()), algorithm, custom)
        slopes, sums = [*torch.autograd.grad(loss, leaves, materialize_grads=True)], [whole_sums]
    for at in chunks:
        chunk = hidden[at].detach().requires_grad_()
        logprobs = head(chunk, ids[at])
        if slopes:
            torch.autograd.backward([one for one in logprobs if one is not None], [slope[at] for slope in slopes])
        else:
            loss, chunk_sums = summed_loss(logprobs, targets[at], algorithm)
            loss.backward()
            sums.append(chunk_sums)
        assert chunk.grad is not None
        gradients.append(chunk.grad)
        found.append(logprobs.sampled.detach())
    return torch.cat(gradients), torch.cat(found), torch.stack(sums).sum(0)
