"""The sampling loop of the `torch` and `megatron` backends, over a model that keeps its own cache."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from gpu.generators.protocol import Request, Sample
from grpo.algorithm.rollouts import STEPS_BETWEEN_PAUSES, Sampling
from grpo.algorithm.truncation import kept_tokens
from grpo.errors import UnsoundStep

Key = TypeVar("Key", bound=Hashable)


class Decoder(Protocol):
    device: torch.device

    def read(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[np.ndarray | None]:
        """Prefills the requests, and adds a row for each copy. Returns each request's experts, if they are recorded."""

    def keep(self, rows: torch.Tensor) -> None:
        """Keeps only these rows of the batch, in this order."""

    def draw(self, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        """`sample` on each row's latest logits."""

    def advance(self, tokens: torch.Tensor) -> None: ...

    def experts(self, rows: int, tokens: int) -> torch.Tensor:
        """The routers' choices in the last pass, as rows x tokens x layers x choices."""


@dataclass
class _Row(Generic[Key]):
    key: Key
    random: np.random.Generator
    """Its own, so that a completion does not depend on the rest of its batch."""
    limit: int
    experts: list[np.ndarray]
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def sample(self, *, is_paused: bool) -> Sample:
        logprobs = np.array(self.logprobs, np.float32)
        if not np.isfinite(logprobs).all():
            raise UnsoundStep("The model's logits are not finite, so it has diverged or its weights are broken.")
        experts = np.concatenate(self.experts) if self.experts and not is_paused else None
        return Sample(np.array(self.ids, np.int32), logprobs, experts, is_paused)


class Batch(Generic[Key]):
    """The rows that a decoder has, with what they have drawn so far."""

    def __init__(self, decoder: Decoder, sampling: Sampling, stop_ids: frozenset[int]) -> None:
        self._decoder, self._sampling, self._stop_ids = decoder, sampling, stop_ids
        self._rows: list[_Row[Key]] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, requests: Mapping[tuple[Key, ...], Request]) -> None:
        """Each request comes with a key for each of its copies."""
        found = self._decoder.read(list(requests.values()), self._sampling)
        for (keys, request), experts in zip(requests.items(), found, strict=True):
            for copy, key in enumerate(keys):
                random, limit = np.random.default_rng(request.seed + copy), request.limit_in(self._sampling)
                self._rows.append(_Row(key, random, limit, [] if experts is None else [experts]))

    def step(self) -> dict[Key, Sample]:
        """Draws a token in each row, and returns the samples that this has finished."""
        decoder, rows = self._decoder, self._rows
        draws = torch.tensor([row.random.random() for row in rows], dtype=torch.float64, device=decoder.device)
        tokens, logprobs = decoder.draw(draws, self._sampling)
        ended = []
        for at, (row, token, logprob) in enumerate(zip(rows, tokens.tolist(), logprobs.tolist(), strict=True)):
            row.ids.append(token)
            row.logprobs.append(logprob)
            if token in self._stop_ids or len(row.ids) == row.limit:
                ended.append(at)
        finished = {rows[at].key: rows[at].sample(is_paused=False) for at in ended}
        kept = _without(ended, len(rows))
        self._rows = [rows[at] for at in kept]
        if kept and ended:
            decoder.keep(index := torch.tensor(kept, device=decoder.device))
            tokens = tokens[index]
        if kept:
            self._feed(tokens)
        return finished

    def drawn(self) -> dict[Key, Sample]:
        return {row.key: row.sample(is_paused=True) for row in self._rows}

    def _feed(self, tokens: torch.Tensor) -> None:
        self._decoder.advance(tokens)
        if self._sampling.records_experts:
            for row, own in zip(self._rows, self._decoder.experts(len(self), 1).short().cpu().numpy(), strict=True):
                row.experts.append(own)


def _without(ended: Sequence[int], rows: int) -> list[int]:
    """The last rows fill the gaps, so that a cache has to move only those."""
    kept = list(range(rows))
    for at in reversed(ended):
        kept[at] = kept[-1]
        kept.pop()
    return kept


def decode(
    new_decoder: Callable[[], Decoder],
    requests: Sequence[Request],
    sampling: Sampling,
    stop_ids: frozenset[int],
    max_batch: int,
) -> list[list[Sample]]:
    """In batches that nothing joins. One that may be paused ends once half of its rows have, and is filled up anew."""
    found: dict[tuple[int, int], Sample] = {}
    for members in _batches(requests, max_batch):
        batch = Batch[tuple[int, int]](new_decoder(), sampling, stop_ids)
        batch.add({tuple((at, copy) for copy in range(requests[at].copies)): requests[at] for at in members})
        least, steps = (len(batch) // 2, STEPS_BETWEEN_PAUSES) if sampling.may_pause else (0, float("inf"))
        while len(batch) > least and steps:
            found |= batch.step()
            steps -= 1
        found |= batch.drawn()
        del batch  # Its cache makes room for the next one's.
    return [[found[at, copy] for copy in range(request.copies)] for at, request in enumerate(requests)]


def _batches(requests: Sequence[Request], most_rows: int) -> list[list[int]]:
    """Requests of like length go together."""
    batches: list[list[int]] = []
    room = 0
    for at in sorted(range(len(requests)), key=lambda at: len(requests[at].prompt_ids)):
        if requests[at].copies > room:
            batches.append([])
            room = most_rows
        batches[-1].append(at)
        room -= requests[at].copies
    return batches


def sample(logits: torch.Tensor, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float() / (sampling.temperature or 1.0)
    if sampling.top_k or sampling.top_p < 1:
        logits = logits.masked_fill(~kept_tokens(logits, sampling.top_p, sampling.top_k), -torch.inf)
    logprobs = logits.log_softmax(-1)
    if sampling.temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    else:
        tokens = logprobs.argmax(-1, keepdim=True)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
