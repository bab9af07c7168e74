"""The one loss. It is a sum over tokens, and the trainer divides once, when it updates."""

from dataclasses import dataclass

import torch

from grpo.recipe import Algorithm

# exp() of a larger log-ratio would let one token swamp the gradient, or overflow.
_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class TokenTargets:
    """One value for each completion token."""

    advantage: torch.Tensor
    weight: torch.Tensor
    old_logprobs: torch.Tensor | None
    """None in a step's first update, where the old policy is the current one."""
    reference_logprobs: torch.Tensor | None

    def __getitem__(self, rows: slice) -> "TokenTargets":
        old, reference = (None if t is None else t[rows] for t in (self.old_logprobs, self.reference_logprobs))
        return TokenTargets(self.advantage[rows], self.weight[rows], old, reference)


def summed_loss(
    logprobs: torch.Tensor, targets: TokenTargets, algorithm: Algorithm
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weighted sums of the loss, and of the KL estimate within it."""
    old = logprobs.detach() if targets.old_logprobs is None else targets.old_logprobs
    ratio = (logprobs - old).clamp(max=_MAX_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - algorithm.clip, 1 + algorithm.clip)
    loss = -torch.minimum(ratio * targets.advantage, clipped * targets.advantage)
    kl = torch.zeros_like(loss)
    if targets.reference_logprobs is not None:
        log_ratio = (targets.reference_logprobs - logprobs).clamp(max=_MAX_LOG_RATIO)
        kl = log_ratio.expm1() - log_ratio
    return ((loss + algorithm.kl * kl) * targets.weight).sum(), (kl.detach() * targets.weight).sum()
