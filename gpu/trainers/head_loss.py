"""Takes the loss through the output layer, a chunk of tokens at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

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
    return TokenLogprobs(*map(torch.cat, zip(*(head(hidden[at], ids[at]) for at in chunks), strict=True)))


def backward_through_head(
    head: HeadFunction,
    chunks: Sequence[slice],
    hidden: torch.Tensor,
    ids: torch.Tensor,
    targets: TokenTargets,
    algorithm: Algorithm,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the gradient of `hidden`, the log-probabilities, and the sums of `summed_loss`."""
    if targets.needs_whole_completions(algorithm):
        targets = targets.knowing(chunked_logprobs(head, chunks, hidden, ids).sampled)
    gradients, found, sums = [], [], []
    for at in chunks:
        chunk = hidden[at].detach().requires_grad_()
        logprobs = head(chunk, ids[at])
        loss, chunk_sums = summed_loss(logprobs, targets[at], algorithm)
        loss.backward()
        assert chunk.grad is not None
        gradients.append(chunk.grad)
        found.append(logprobs.sampled.detach())
        sums.append(chunk_sums)
    return torch.cat(gradients), torch.cat(found), torch.stack(sums).sum(0)
