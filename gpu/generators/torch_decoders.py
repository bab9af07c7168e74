"""The two ways in which the `torch` backend keeps a transformers model's cache."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from gpu.generators import decode_attention, group_cache
from gpu.generators.decoding import sample
from gpu.generators.group_cache import Branch, GroupCache, Prompt
from gpu.generators.padded_rows import PaddedRows
from gpu.generators.protocol import Request
from gpu.models.routers import routers_of
from gpu.models.vision import Shown, position_shift, seeing
from grpo.algorithm.rollouts import Sampling


class _ModelDecoder:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.device = model, model.device
        self._logits = torch.empty(0)

    def draw(self, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        return sample(self._logits, draws, sampling)

    def experts(self, rows: int, tokens: int) -> torch.Tensor:
        return routers_of(self._model).latest(rows * tokens).unflatten(0, (rows, tokens))

    def _shifts_of(self, requests: Sequence[Request]) -> torch.Tensor:
        return torch.tensor(
            [[position_shift(self._model, r.prompt_ids, r.pixels)] for r in requests], device=self.device
        )


class GroupDecoder(_ModelDecoder):
    """Reads and keeps a group's prompt once. Requests can join its batch."""

    attention = group_cache.IMPLEMENTATION

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._cache, self._shifts = GroupCache(), torch.empty(0, dtype=torch.long)

    def read(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[np.ndarray | None]:
        trees = _Trees(requests, len(self._cache))
        self._cache.begin_reading(trees.prompts)
        ids, positions = (
            torch.from_numpy(np.concatenate(parts)).long()[None] for parts in (trees.ids, trees.positions)
        )
        with seeing(self._model, trees.shown):
            logits = self._forward(ids, positions, torch.tensor([path[-1] for path in trees.paths]))[0]
        copies = torch.tensor([request.copies for request in requests])
        self._logits = torch.cat([self._logits, logits.repeat_interleave(copies, 0)])
        self._shifts = torch.cat([self._shifts, self._shifts_of(requests).repeat_interleave(copies, 0)])
        experts = self.experts(*ids.shape)[0].short().numpy() if sampling.records_experts else None
        return [None if experts is None else experts[path] for path in trees.paths]

    def keep(self, rows: torch.Tensor) -> None:
        self._cache.keep(rows)
        self._shifts = self._shifts[rows]

    def advance(self, tokens: torch.Tensor) -> None:
        self._logits = self._forward(tokens[:, None], self._cache.next_positions() + self._shifts, 1)[:, -1]

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor, logits_to_keep: Any) -> torch.Tensor:
        options = {"use_cache": False, "logits_to_keep": logits_to_keep, "group_cache": self._cache}
        logits: torch.Tensor = self._model(input_ids=ids, position_ids=positions, **options).logits
        return logits


class _Trees:
    """Requests in one row of tokens, in which those of a group have their prompt once."""

    def __init__(self, requests: Sequence[Request], first_row: int) -> None:
        self.ids: list[np.ndarray] = []
        self.positions: list[np.ndarray] = []
        self.prompts: list[Prompt] = []
        self.shown: list[Shown] = []
        self.paths = [np.zeros(0, int)] * len(requests)
        """For each request, where its ids are."""
        self._end, rows = 0, [*accumulate((request.copies for request in requests), initial=first_row)]
        groups = defaultdict(list)
        for at, request in enumerate(requests):
            groups[request.prompt_ids[: request.shared].tobytes(), id(request.pixels)].append(at)
        for members in groups.values():
            first = requests[members[0]]
            shared = first.prompt_ids[: first.shared]
            prompt = Prompt(self._append(shared, 0), [])
            for at in members:
                own = self._append(requests[at].prompt_ids[len(shared) :], len(shared))
                prompt.branches.append(Branch(own, slice(rows[at], rows[at + 1])))
                self.paths[at] = np.r_[prompt.tokens, own]
            self.prompts.append(prompt)
            self.shown += [Shown(prompt.tokens.start, self._end, shared, first.pixels)] if first.pixels else []

    def _append(self, ids: np.ndarray, position: int) -> slice:
        self.ids.append(ids)
        self.positions.append(position + np.arange(len(ids)))
        self._end += len(ids)
        return slice(self._end - len(ids), self._end)


class RowDecoder(_ModelDecoder):
    """Decodes with transformers' own KV cache, in which each row has a copy of its prompt."""

    _cache: Cache | None

    def __init__(self, model: PreTrainedModel, has_plain_attention: bool) -> None:
        super().__init__(model)
        self.attention = decode_attention.IMPLEMENTATION if has_plain_attention else None

    def read(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[np.ndarray | None]:
        rows = PaddedRows(requests, self.device)
        self._mask, self._cache, self._shifts = rows.mask, None, self._shifts_of(requests)
        with seeing(self._model, rows.shown):
            self._forward(rows.ids, (rows.mask.cumsum(1) - 1).clamp(min=0))
        return rows.fan_out(self, sampling)

    def keep(self, rows: torch.Tensor) -> None:
        assert self._cache is not None
        self._cache.reorder_cache(rows)
        self._mask, self._logits, self._shifts = self._mask[rows], self._logits[rows], self._shifts[rows]

    def advance(self, tokens: torch.Tensor) -> None:
        positions = self._mask.sum(1, keepdim=True) + self._shifts
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self._forward(tokens[:, None], positions)

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        output = self._model(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions,
            past_key_values=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache, self._logits = output.past_key_values, output.logits[:, -1]
