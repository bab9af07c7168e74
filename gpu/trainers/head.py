"""From hidden states to log-probabilities, in chunks, so that the logits of a whole micro-batch never exist at once."""

import torch
from transformers import PreTrainedModel

from grpo.errors import BadInput
from grpo.loss import TokenLogprobs
from grpo.memory import LOGITS_IN_A_CHUNK
from grpo.plan import Plan
from grpo.truncation import kept_tokens

# Logits in one chunk. On a CPU, a chunk should stay near the cache; on a GPU, it should fill the matrix units.
_CHUNK_VALUES = {"cpu": 2**24, "cuda": LOGITS_IN_A_CHUNK}
# Finding a nucleus can mean sorting the logits, which takes several times their memory.
_SORTING_COST = 4


class Head:
    def __init__(self, model: PreTrainedModel, plan: Plan) -> None:
        config = model.config.get_text_config()
        self._layer, self._sampling = model.get_output_embeddings(), plan.recipe.rollout
        self._truncates = bool(self._sampling.top_k) or self._sampling.top_p < 1
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._most_tokens = max(
            _CHUNK_VALUES[plan.device] // config.vocab_size // (_SORTING_COST if self._truncates else 1), 1
        )
        self._model = model
        fuse = plan.device == "cuda" and plan.recipe.trainer.compile and not self._truncates
        self.logprobs = torch.compile(self._logprobs, dynamic=True) if fuse else self._logprobs

    def chunks(self, tokens: int, budget: int) -> list[slice]:
        """Of even size, and smaller with the micro-batch, so that halving that frees memory here too."""
        count = -(-tokens // min(self._most_tokens, max(budget // 4, 1)))
        return [slice(tokens * at // count, tokens * (at + 1) // count) for at in range(count)]

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._layer(hidden)
        if self._scale != 1.0:
            logits = logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    def _logprobs(self, hidden: torch.Tensor, ids: torch.Tensor) -> TokenLogprobs:
        logits, sampling = self._logits(hidden).float(), self._sampling
        if sampling.temperature != 1.0:
            logits = logits / sampling.temperature
        whole = -torch.nn.functional.cross_entropy(logits, ids, reduction="none")
        if not self._truncates:
            return TokenLogprobs(whole, whole)
        # The generator did draw the token, even if rounding or an update now puts it just outside.
        kept = kept_tokens(logits.detach(), sampling.top_p, sampling.top_k).scatter_(1, ids[:, None], True)
        sampled = -torch.nn.functional.cross_entropy(logits.masked_fill(~kept, -torch.inf), ids, reduction="none")
        return TokenLogprobs(sampled, whole)

    def require_same_logits(self) -> torch.Tensor:
        model = self._model
        ids = torch.arange(1, 5, device=model.device)[None]
        ours = self._logits(model.base_model(input_ids=ids, use_cache=False).last_hidden_state).float()
        theirs = model(input_ids=ids, use_cache=False).logits.float()
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise BadInput(f"{type(model).__name__} changes its logits in a way that the trainer does not know.")
        return ours
