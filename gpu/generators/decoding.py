"""The sampling loop of the `torch` and `megatron` backends, over a model that keeps its own cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from gpu.generators.protocol import Request, Sample
from gpu.models.vision import Shown
from grpo.algorithm.rollouts import Sampling
from grpo.algorithm.truncation import kept_tokens
from grpo.errors import UnsoundStep


class Decoder(Protocol):
    device: torch.device

    def begin(self, prompts: torch.Tensor, mask: torch.Tensor, sampling: Sampling, requests: Sequence[Request]) -> None:
        """Prefills the requests' prompts, which are padded on the left."""

    def keep(self, rows: torch.Tensor) -> None:
        """Keeps only these rows of the batch. A repeated index copies its row."""

    def draw(self, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        """`sample` on each row's latest logits."""

    def advance(self, tokens: torch.Tensor) -> None: ...

    def experts(self, rows: int, tokens: int) -> torch.Tensor:
        """The routers' choices in the last pass, as rows x tokens x layers x choices."""


def decode(
    decoder: Decoder, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int], max_batch: int
) -> list[list[Sample]]:
    by_length = sorted(range(len(requests)), key=lambda at: len(requests[at].prompt_ids))
    size = max_batch // sampling.completions
    results: dict[int, list[Sample]] = {}
    for start in range(0, len(requests), size):
        batch = by_length[start : start + size]
        results.update(zip(batch, _batch(decoder, [requests[at] for at in batch], sampling, stop_ids), strict=True))
    return [results[at] for at in range(len(requests))]


def _batch(
    decoder: Decoder, requests: list[Request], sampling: Sampling, stop_ids: frozenset[int]
) -> list[list[Sample]]:
    limits = [request.limit or sampling.max_new_tokens for request in requests]
    device, limit, copies = decoder.device, max(limits), sampling.completions
    prompts, mask = (t.to(device) for t in _padded_on_the_left([request.prompt_ids for request in requests]))
    # Each completion has its own random stream, so it does not depend on the rest of its batch.
    streams = [
        np.random.default_rng(request.seed + copy).random(limit) for request in requests for copy in range(copies)
    ]
    draws = torch.from_numpy(np.stack(streams)).to(device)
    stops = torch.tensor(sorted(stop_ids), dtype=torch.long, device=device)
    ids = torch.full(draws.shape, -1, device=device)
    logprobs = torch.zeros(draws.shape, device=device)
    live = torch.arange(len(draws), device=device)
    last = torch.tensor(limits, device=device).repeat_interleave(copies) - 1
    decoder.begin(prompts, mask, replace(sampling, max_new_tokens=limit), requests)
    routing = _Routing(decoder, requests, prompts.shape[1], copies, limit) if sampling.records_experts else None
    decoder.keep(live // copies)
    for at in range(limit):
        tokens, logprobs[live, at] = decoder.draw(draws[live, at], sampling)
        ids[live, at] = tokens
        going_on = ((tokens[:, None] != stops).all(1) & (last[live] > at)).nonzero()[:, 0]
        if not len(going_on):
            break
        if len(going_on) < len(live):
            decoder.keep(going_on)
            live, tokens = live[going_on], tokens[going_on]
        decoder.advance(tokens)
        if routing:
            routing.note(live, at)
    all_ids, all_logprobs = ids.int().cpu().numpy(), logprobs.cpu().numpy()
    if not np.isfinite(all_logprobs).all():
        raise UnsoundStep("The model's logits are not finite, so it has diverged or its weights are broken.")
    rows = zip(all_ids, all_logprobs, strict=True)
    samples = [Sample(row[row >= 0], values[row >= 0]) for row, values in rows]
    if routing:
        samples = [replace(one, experts=routing.of(row, len(one.ids))) for row, one in enumerate(samples)]
    return [samples[start : start + copies] for start in range(0, len(samples), copies)]


class _Routing:
    """The experts of a batch. It is made after the pass over the prompts."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request], width: int, copies: int, limit: int) -> None:
        self._decoder, self._copies, padded = decoder, copies, decoder.experts(len(requests), width).short()
        self._prompts = [row[-len(one.prompt_ids) :] for row, one in zip(padded.cpu().numpy(), requests, strict=True)]
        self._own = padded.new_zeros((len(requests) * copies, limit, *padded.shape[2:]))

    def note(self, live: torch.Tensor, at: int) -> None:
        self._own[live, at] = self._decoder.experts(len(live), 1)[:, 0].short()

    def of(self, row: int, tokens: int) -> np.ndarray:
        return np.concatenate([self._prompts[row // self._copies], self._own[row, : tokens - 1].cpu().numpy()])


def shown_in(requests: Sequence[Request], width: int) -> list[Shown]:
    """Where the images stand among prompts that are padded on the left to `width`."""
    return [
        Shown(row * width - len(request.prompt_ids), row * width, request.prompt_ids, request.pixels)
        for row, request in enumerate(requests, 1)
        if request.pixels
    ]


def _padded_on_the_left(prompts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.from_numpy(
        np.stack([np.pad(prompt, (width - len(prompt), 0), constant_values=-1) for prompt in prompts])
    )
    return ids.long().clamp(min=0), (ids >= 0).long()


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
