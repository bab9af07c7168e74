"""Collects the experts that a group's tokens were sent to, reply by reply."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from grpo.errors import PermanentError


class RoutingRecord:
    def __init__(self) -> None:
        self.of_prompt: np.ndarray | None = None
        self._pieces: dict[int, list[np.ndarray]] = defaultdict(list)
        self._outdated: set[int] = set()
        self._prompt_is_outdated = False

    def restore(self, of_prompt: np.ndarray | None, of_completions: Sequence[np.ndarray | None]) -> None:
        """For a group that goes on after a pause. What the generator then reads again gets its new choices."""
        self.of_prompt, self._prompt_is_outdated, self._outdated = of_prompt, True, set(range(len(of_completions)))
        self._pieces |= {copy: [experts] for copy, experts in enumerate(of_completions) if experts is not None}

    def forget(self, copy: int) -> None:
        self._pieces[copy] = []
        self._outdated.discard(copy)

    def add(self, copy: int, experts: np.ndarray, prompt_tokens: int) -> None:
        """`experts` covers the whole sequence so far. Earlier replies keep the choices that they were sampled with."""
        if copy in self._outdated:
            self.forget(copy)
        known = prompt_tokens + sum(map(len, self._pieces[copy]))
        if (np.diff(np.sort(experts[known - 1 :]), axis=-1) == 0).any():
            raise PermanentError(
                "The generator's kernels do not report which experts they choose, which `rollout.router_replay` needs. "
                "With vLLM, leave `generator.vllm.moe_backend` unset."
            )
        narrowest = np.min_scalar_type(experts.max())
        if self._prompt_is_outdated or not (copy or self._pieces[copy]):
            self.of_prompt, self._prompt_is_outdated = experts[:prompt_tokens].astype(narrowest), False
        self._pieces[copy].append(experts[known:].astype(narrowest))

    def of_completion(self, copy: int) -> np.ndarray | None:
        return np.concatenate(self._pieces[copy]) if self._pieces[copy] else None
