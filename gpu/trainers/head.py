"""From hidden states to log-probabilities, in chunks, so that the logits of a whole micro-batch never exist at once."""

import torch
from transformers import PreTrainedModel

from grpo.errors import BadInput
from grpo.plan import Plan

# Logits in one chunk. On a CPU, a chunk should stay near the cache; on a GPU, it should fill the matrix units.
_CHUNK_VALUES = {"cpu": 2**24, "cuda": 2**29}


class Head:
    def __init__(self, model: PreTrainedModel, plan: Plan) -> None:
        config = model.config.get_text_config()
        self._layer, self._temperature = model.get_output_embeddings(), plan.recipe.rollout.temperature
        self._scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._most_tokens = max(_CHUNK_VALUES[plan.device] // config.vocab_size, 1)
        self._require_same_logits(model)
        fuse = plan.device == "cuda" and plan.recipe.trainer.compile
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

    def _logprobs(self, hidden: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logits = self._logits(hidden).float()
        if self._temperature != 1.0:
            logits = logits / self._temperature
        return -torch.nn.functional.cross_entropy(logits, ids, reduction="none")

    @torch.no_grad()
    def _require_same_logits(self, model: PreTrainedModel) -> None:
        ids = torch.arange(1, 5, device=model.device)[None]
        ours = self._logits(model.base_model(input_ids=ids, use_cache=False).last_hidden_state).float()
        theirs = model(input_ids=ids, use_cache=False).logits.float()
        if (ours - theirs).norm() > 0.02 * theirs.norm():
            raise BadInput(f"{type(model).__name__} changes its logits in a way that the trainer does not know.")
