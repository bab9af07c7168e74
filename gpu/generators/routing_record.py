"""Collects the experts that a group's tokens were sent to, reply by reply."""

from collections import defaultdict

import numpy as np

from grpo.errors import PermanentError


class RoutingRecord:
    def __init__(self) -> None:
        self.of_prompt: np.ndarray | None = None
        self._pieces: dict[int, list[np.ndarray]] = defaultdict(list)

    def add(self, copy: int, experts: np.ndarray, prompt_tokens: int) -> None:
        """`experts` covers the whole sequence so far. Earlier replies keep the choices that they were sampled with."""
        known = prompt_tokens + sum(map(len, self._pieces[copy]))
        if (np.diff(np.sort(experts[known - 1 :]), axis=-1) == 0).any():
            raise PermanentError(
                "The generator's kernels do not report which experts they choose, which `rollout.router_replay` needs. "
                "With vLLM, leave `generator.vllm.moe_backend` unset."
            )
        narrowest = np.min_scalar_type(experts.max())
        if not (copy or self._pieces[copy]):
            self.of_prompt = experts[:known].astype(narrowest)
        self._pieces[copy].append(experts[known:].astype(narrowest))

    def of_completion(self, copy: int) -> np.ndarray | None:
        return np.concatenate(self._pieces[copy]) if self._pieces[copy] else None
