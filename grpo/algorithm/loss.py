"""The policy loss for all algorithms. It is a sum over tokens, which the trainer divides once, at the update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from grpo.algorithm.custom import CustomLoss
from grpo.algorithm.objective import Objective
from grpo.algorithm.rollouts import Completion
from grpo.algorithm.settings import Algorithm, Method

# exp() of a larger log-ratio would let one token swamp the gradient, or overflow.
_MAX_LOG_RATIO = 20.0


class TokenLogprobs(NamedTuple):
    sampled: torch.Tensor
    """Under the distribution that tokens are drawn from, with top-p and top-k."""
    whole: torch.Tensor
    """Without top-p and top-k. The KL term needs these, as the reference model would truncate to other tokens."""
    entropy: torch.Tensor | None = None
    """Of the whole distribution at each token. It is computed only if the loss needs it."""


@dataclass(frozen=True)
class TokenTargets:
    """One value for each completion token."""

    advantage: torch.Tensor
    weight: torch.Tensor
    owner: torch.Tensor
    """The index of the token's completion."""
    length: torch.Tensor
    """How many tokens of that completion are trained on."""
    generator_logprobs: torch.Tensor
    old_logprobs: torch.Tensor | None
    """None in a step's first update, where the old policy is the current one."""
    reference_logprobs: torch.Tensor | None
    teacher_logprobs: torch.Tensor | None = None
    masks: Sequence[np.ndarray] = ()
    """For each completion, the tokens that are trained on. They are on the host, so using them waits for no GPU."""
    mean_log_ratio: torch.Tensor | None = None
    """The mean over the token's completion."""
    mean_gap: torch.Tensor | None = None
    """The same for the log-ratio of the old policy to the generator."""

    def __getitem__(self, rows: slice | torch.Tensor) -> "TokenTargets":
        tensors = {name: values for name, values in vars(self).items() if isinstance(values, torch.Tensor)}
        return replace(self, masks=(), **{name: values[rows] for name, values in tensors.items()})

    def needs_whole_completions(self, algorithm: Algorithm) -> bool:
        return (
            algorithm.method.ratio != "token" and self.old_logprobs is not None
        ) or algorithm.importance_ratio != "token"

    def knowing(self, logprobs: torch.Tensor) -> "TokenTargets":
        """A copy with the completions' means filled in, from the current log-probabilities of all the tokens."""
        old = logprobs if self.old_logprobs is None else self.old_logprobs
        return replace(
            self, mean_log_ratio=self._means(logprobs - old), mean_gap=self._means(old - self.generator_logprobs)
        )

    def _means(self, values: torch.Tensor) -> torch.Tensor:
        shares = torch.where(self.weight > 0, values, 0) / self.length
        return torch.zeros_like(shares).index_add_(0, self.owner, shares)[self.owner]


def token_targets(
    completions: Sequence[Completion],
    objective: Objective,
    old: Mapping[Completion, np.ndarray] | None,
    reference: torch.Tensor | None,
    device: torch.device,
) -> TokenTargets:
    def joined(arrays: list[np.ndarray]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device)

    def repeated(values: Sequence[float], dtype: type) -> torch.Tensor:
        return joined([np.repeat(np.array(values, dtype), [len(c.ids) for c in completions])])

    taught = [c.teacher_logprobs for c in completions if c.teacher_logprobs is not None]
    return TokenTargets(
        advantage=repeated([objective.advantages[c] for c in completions], np.float32),
        weight=joined([objective.weights[c] for c in completions]),
        owner=repeated(range(len(completions)), np.int64),
        length=repeated([c.loss_mask.sum() for c in completions], np.float32),
        generator_logprobs=joined([c.logprobs for c in completions]),
        old_logprobs=None if old is None else joined([old[c] for c in completions]),
        reference_logprobs=reference,
        teacher_logprobs=joined(taught) if taught else None,
        masks=[objective.weights[c] > 0 for c in completions],
    )


def summed_loss(
    logprobs: TokenLogprobs, targets: TokenTargets, algorithm: Algorithm, custom: CustomLoss | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss, and four sums for the metrics: the loss, the KL estimate, the clipped tokens and the entropy."""
    current, advantage = logprobs.sampled, targets.advantage
    old = current.detach() if targets.old_logprobs is None else targets.old_logprobs
    if targets.teacher_logprobs is not None:
        # As an advantage, this gives the gradient of the reverse KL divergence at each token.
        preference = (targets.teacher_logprobs - logprobs.whole.detach()).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        advantage = advantage + algorithm.teacher_weight * preference
    if custom:
        given = vars(targets) | {"logprobs": current, "old_logprobs": old, "advantages": advantage}
        loss = custom.of_tokens(given | {"entropy": logprobs.entropy}, targets.masks)
        is_clipped = torch.zeros_like(loss, dtype=torch.bool)
    else:
        loss, is_clipped = _policy_term(current, old, advantage, targets, algorithm.method)
    if isinstance(algorithm.importance_cap, float):
        loss = loss * _importance(old, targets, algorithm, algorithm.importance_cap)
    kl = entropy = torch.zeros_like(loss)
    if targets.reference_logprobs is not None:
        gap = (targets.reference_logprobs - logprobs.whole).clamp(max=_MAX_LOG_RATIO)
        kl = (gap.expm1() - gap) * (_bounded_exp(current - old) if algorithm.kl_corrected else 1)
    if logprobs.entropy is not None:
        entropy = logprobs.entropy
        loss = loss - algorithm.entropy_bonus * entropy
    total = ((loss + algorithm.kl * kl) * targets.weight).sum()
    clipped = (is_clipped & (targets.weight > 0)).sum()
    return total, torch.stack([total, (kl * targets.weight).sum(), clipped, (entropy * targets.weight).sum()]).detach()


def _policy_term(
    current: torch.Tensor, old: torch.Tensor, advantage: torch.Tensor, targets: TokenTargets, method: Method
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's loss, and whether it is clipped."""
    log_ratio = current - old
    if method.ratio != "token" and targets.old_logprobs is not None:
        assert targets.mean_log_ratio is not None
        # The sequence's log-ratio as the value, with the token's own gradient. These sum to the sequence's gradient.
        log_ratio = targets.mean_log_ratio + (current - current.detach())
    ratio = _bounded_exp(log_ratio * targets.length if method.ratio == "product" else log_ratio)
    low, high = 1 - method.clip, 1 + method.clip_high
    if method.clipping == "weight":
        surprise = -current * targets.length if method.ratio == "product" else -current
        return ratio.detach().clamp(max=high) * advantage * surprise, (ratio > high) & (advantage != 0)
    is_clipped = ((ratio > high) & (advantage > 0)) | ((ratio < low) & (advantage < 0))
    return -torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage), is_clipped


def _importance(old: torch.Tensor, targets: TokenTargets, algorithm: Algorithm, cap: float) -> torch.Tensor:
    """Corrects for the policy that sampled each token. PPO's clip is apart from that, around the old policy."""
    gap = old - targets.generator_logprobs if algorithm.importance_ratio == "token" else targets.mean_gap
    assert gap is not None
    weight = _bounded_exp(gap * targets.length if algorithm.importance_ratio == "product" else gap)
    if algorithm.importance_outliers == "mask":
        return weight * ((weight <= cap) & (weight >= 1 / cap))
    return weight.clamp(max=cap)


def _bounded_exp(log_ratio: torch.Tensor) -> torch.Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
