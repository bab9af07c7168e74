"""A frozen model that gives its log-probability for each token that the student has sampled."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gpu.trainers.backbone import Backbone
from gpu.trainers.head import Head
from gpu.trainers.head_loss import chunked_logprobs, completion_ids
from gpu.trainers.rows import Packer
from gpu.trainers.sharding import ShardedModel
from gpu.workers.ranks import Ranks
from grpo.algorithm.objective import IDLE
from grpo.algorithm.packing import by_completion, completions_in, tree_of
from grpo.algorithm.rollouts import Completion, Group
from grpo.errors import PermanentError
from grpo.planning.plan import Plan

# For an id that only pads the student's output layer, and lies past the end of the teacher's.
_NEVER = -30.0


class Teacher:
    def __init__(self, folder: Path, plan: Plan, ranks: Ranks) -> None:
        """`plan` is the teacher's own."""
        self._backbone = Backbone(ShardedModel(folder, plan, ranks), folder, plan)
        self._head, self._packer = Head(self._backbone.logits, plan), Packer(plan, ranks)
        self._device, self._tokens = torch.device(plan.device), plan.fit.microbatch_tokens
        self._vocabulary = plan.architecture.vocabulary

    @torch.no_grad()
    def scored(self, groups: Sequence[Group]) -> list[Group]:
        """All ranks call it together, each with groups of its own."""
        found: dict[Completion, np.ndarray] = {}
        for batch in self._packer.microbatches([*map(tree_of, groups)], self._tokens):
            trees = batch or IDLE.trees
            rows, ids = self._packer.rows(trees, self._tokens), completion_ids(completions_in(trees), self._device)
            with self._backbone.hidden_states(replace(rows, ids=self._known(rows.ids))) as hidden:
                chunks = self._head.chunks(len(ids), self._tokens)
                logprobs = chunked_logprobs(self._head.logprobs, chunks, hidden, self._known(ids)).whole
            found |= by_completion(completions_in(batch), logprobs.where(ids < self._vocabulary, _NEVER).cpu().numpy())
        torch.cuda.empty_cache()  # For a trainer on the same GPU.
        if not all(np.isfinite(values).all() for values in found.values()):
            raise PermanentError("Some of the teacher's log-probabilities are not finite, so its weights are broken.")
        return [
            replace(group, completions=tuple(replace(c, teacher_logprobs=found[c]) for c in group.completions))
            for group in groups
        ]

    def _known(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.where(ids < self._vocabulary, 0)
