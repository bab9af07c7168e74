"""From hidden states to log-probabilities, in chunks, so that the logits of a whole micro-batch never exist at once."""

from collections.abc import Callable

import torch

from grpo.algorithm.loss import TokenLogprobs
from grpo.algorithm.truncation import kept_tokens
from grpo.planning.memory import LOGITS_IN_A_CHUNK
from grpo.planning.plan import Plan

# Logits in one chunk. Each chunk also costs a whole gradient of the output layer, so few and large ones are fastest.
_CHUNK_VALUES = {"cpu": 2**26, "cuda": LOGITS_IN_A_CHUNK}
# Finding a nucleus can mean sorting the logits, which takes several times their memory.
_SORTING_COST = 4
_ENTROPY_COST = 2


class Head:
    def __init__(self, logits: Callable[[torch.Tensor], torch.Tensor], plan: Plan, with_entropy: bool = False) -> None:
        self._logits, self._sampling, self._with_entropy = logits, plan.recipe.rollout, with_entropy
        self._truncates = bool(self._sampling.top_k) or self._sampling.top_p < 1
        cost = plan.architecture.vocabulary * (_SORTING_COST if self._truncates else 1)
        self._most_tokens = max(_CHUNK_VALUES[plan.device] // cost, 1)
        self.logprobs = torch.compile(self._logprobs, dynamic=True) if plan.compiles_head else self._logprobs

    def chunks(self, tokens: int, budget: int) -> list[slice]:
        """Chunks of equal size. They shrink with the micro-batch, so halving it frees memory here too."""
        most = min(self._most_tokens, budget // 4) // (_ENTROPY_COST if self._with_entropy else 1)
        count = -(-tokens // max(most, 1))
        return [slice(tokens * at // count, tokens * (at + 1) // count) for at in range(count)]

    def _logprobs(self, hidden: torch.Tensor, ids: torch.Tensor) -> TokenLogprobs:
        logits = self._logits(hidden).float()
        if self._sampling.temperature != 1.0:
            logits = logits / self._sampling.temperature
        whole, entropy = self._picked(logits, ids), self._entropy(logits) if self._with_entropy else None
        if not self._truncates:
            return TokenLogprobs(whole, whole, entropy)
        sampled = self._picked(logits.masked_fill(~self._kept(logits.detach(), ids), -torch.inf), ids)
        return TokenLogprobs(sampled, whole, entropy)

    def _entropy(self, logits: torch.Tensor) -> torch.Tensor:
        logprobs = logits.log_softmax(-1)
        return -(logprobs.exp() * logprobs).sum(-1)

    def _picked(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.cross_entropy(logits, ids, reduction="none")

    def _kept(self, logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        # Always keep the sampled token, even if rounding or an update has moved it just outside top-p or top-k.
        return kept_tokens(logits, self._sampling.top_p, self._sampling.top_k).scatter_(1, ids[:, None], True)
