"""The `torch` backend: samples from any transformers model, through that model's own cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from checkpoints.tensor_files import SafetensorsFolder, TensorsInMemory
from checkpoints.tensor_names import TensorNames
from gpu.generators import decode_attention
from gpu.generators.protocol import Request, Sample
from gpu.models import attention, unusual_attention
from grpo.errors import UnsoundStep
from grpo.rollouts import Sampling
from grpo.truncation import kept_tokens


class TorchGenerator:
    def __init__(self, model: PreTrainedModel, model_folder: Path, max_batch: int) -> None:
        self._model, self._max_batch = model, max_batch
        self._names = TensorNames(model, SafetensorsFolder(model_folder).described)
        self._arrived: dict[str, torch.Tensor] = {}

    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[list[Sample]]:
        by_length = sorted(range(len(requests)), key=lambda at: len(requests[at].prompt_ids))
        size = self._max_batch // sampling.completions
        results: dict[int, list[Sample]] = {}
        has_plain_attention = unusual_attention(self._model) is None
        decoding = attention(self._model, decode_attention.IMPLEMENTATION) if has_plain_attention else nullcontext()
        # The trainer may have compiled these layers, and decoding has a new shape at every token.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), decoding:
            for start in range(0, len(requests), size):
                batch = by_length[start : start + size]
                results.update(
                    zip(batch, self._decode([requests[at] for at in batch], sampling, stop_ids), strict=True)
                )
        return [results[at] for at in range(len(requests))]

    def _decode(self, requests: list[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[list[Sample]]:
        device, limit, copies = self._model.device, sampling.max_new_tokens, sampling.completions
        prompts, mask = (t.to(device) for t in _padded_on_the_left([request.prompt_ids for request in requests]))
        output = self._model(
            input_ids=prompts,
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
        )
        cache = output.past_key_values
        # Each completion has its own stream of draws, so it does not depend on what shares its batch.
        streams = [
            np.random.default_rng(request.seed + copy).random(limit) for request in requests for copy in range(copies)
        ]
        draws = torch.from_numpy(np.stack(streams)).to(device)
        stops = torch.tensor(sorted(stop_ids), dtype=torch.long, device=device)
        ids = torch.full(draws.shape, -1, device=device)
        logprobs = torch.zeros(draws.shape, device=device)
        live = torch.arange(len(draws), device=device)
        cache_rows, logits = live // copies, output.logits[:, -1].repeat_interleave(copies, dim=0)
        for at in range(limit):
            tokens, logprobs[live, at] = _sample(logits, draws[live, at], sampling)
            ids[live, at] = tokens
            going_on = ~torch.isin(tokens, stops)
            live, tokens, cache_rows = live[going_on], tokens[going_on], cache_rows[going_on]
            if not len(live) or at + 1 == limit:
                break
            if at == 0 or len(live) < len(mask):
                cache.reorder_cache(cache_rows)
                mask, cache_rows = mask[cache_rows], torch.arange(len(live), device=device)
            positions = mask.sum(1, keepdim=True)
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            logits = self._model(
                input_ids=tokens[:, None],
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
            ).logits[:, -1]
        if not logprobs.isfinite().all():
            raise UnsoundStep("The model's logits are not finite, so it has diverged or its weights are broken.")
        rows = zip(ids.int().cpu().numpy(), logprobs.cpu().numpy(), strict=True)
        samples = [Sample(row[row >= 0], values[row >= 0]) for row, values in rows]
        return [samples[start : start + copies] for start in range(0, len(samples), copies)]

    def sleep(self) -> None:
        """It holds nothing but its weights between calls."""

    def begin_refit(self) -> None:
        self._arrived = {}

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        self._arrived |= {name: tensor.clone() for name, tensor in tensors}

    def finish_refit(self) -> None:
        # All at once, because one parameter may be fused from tensors in several buckets.
        self._names.load(TensorsInMemory(self._arrived), dict(self._model.named_parameters()))
        self._arrived = {}

    def readable(self) -> dict[str, torch.Tensor]:
        return dict(self._names.to_stored(dict(self._model.named_parameters())))


def _padded_on_the_left(prompts: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    width = max(map(len, prompts))
    ids = torch.from_numpy(
        np.stack([np.pad(prompt, (width - len(prompt), 0), constant_values=-1) for prompt in prompts])
    )
    return ids.long().clamp(min=0), (ids >= 0).long()


def _sample(logits: torch.Tensor, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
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
