"""The `torch` backend: samples from any transformers model."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import Cache, PreTrainedModel

from checkpoints.tensor_files import SafetensorsFolder, TensorsInMemory
from checkpoints.tensor_names import TensorNames
from gpu.generators import decode_attention, group_cache
from gpu.generators.decoding import Decoder, decode, sample, shown_in
from gpu.generators.protocol import Request, Sample, Stream
from gpu.generators.waves import Waves
from gpu.models.cpu_linear import packed_weights
from gpu.models.routers import routers_of
from gpu.models.token_mixing import survey_mixing
from gpu.models.transformers_model import attention
from gpu.models.vision import position_shift, seeing
from grpo.algorithm.rollouts import Sampling
from grpo.errors import PermanentError


class TorchGenerator:
    def __init__(self, model: PreTrainedModel, model_folder: Path, max_batch: int) -> None:
        self._model, self._folder, self._max_batch = model, model_folder, max_batch
        self._has_plain_attention = survey_mixing(model.config).is_plain_attention

    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream:
        return Waves(partial(self._generate, stop_ids=stop_ids), sampling)

    def _generate(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> list[list[Sample]]:
        """Out of memory, halves the batch size for the rest of the run. Random streams do not depend on the batch."""
        while True:
            try:
                return self._decode(requests, sampling, stop_ids)
            except torch.OutOfMemoryError as error:
                rows = min(self._max_batch, len(requests) * sampling.completions)
                if rows < 2 * sampling.completions:
                    raise PermanentError(
                        f"The GPU is out of memory even for the {sampling.completions} completions of one prompt. "
                        f"Lower `max_new_tokens`, or use vLLM. {error}"
                    ) from None
                self._max_batch = rows // 2

    def _decode(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[list[Sample]]:
        model = self._model
        decoder, implementation = _decoder(model, self._has_plain_attention)
        decoding = attention(model, implementation) if implementation else nullcontext()
        recording = routers_of(model).recording() if sampling.records_experts else nullcontext()
        # The trainer may have compiled these layers, and decoding has a new shape at every token.
        with (
            torch.inference_mode(),
            torch.compiler.set_stance("force_eager"),
            decoding,
            packed_weights(model),
            recording,
        ):
            return decode(decoder, requests, sampling, stop_ids, max(self._max_batch, sampling.completions))

    @cached_property
    def _names(self) -> TensorNames:
        """Lazy, because only a refit needs it, and a model shared with the trainer is never refit."""
        return TensorNames(self._model, SafetensorsFolder(self._folder).described)

    @cached_property
    def _units(self) -> list[tuple[dict[str, torch.Tensor], set[str]]]:
        """Parameters that are loaded together, with the stored tensors that they are made of."""
        parameters = dict(self._model.named_parameters())
        units = [{name: parameters[name] for name in unit} for unit in self._names.units]
        shapes = ({name: torch.empty_like(p, device="meta") for name, p in unit.items()} for unit in units)
        return [(unit, {*dict(self._names.to_stored(own))}) for unit, own in zip(units, shapes, strict=True)]

    def sleep(self) -> None:
        for parameter in self._model.parameters():
            parameter.untyped_storage().resize_(0)
        torch.cuda.empty_cache()  # The trainer is another process, and cannot use what this one has cached.

    def begin_refit(self) -> None:
        for parameter in self._model.parameters():
            if not parameter.untyped_storage().nbytes():
                parameter.untyped_storage().resize_(parameter.nbytes)
        self._awaited = self._units
        self._early: dict[str, torch.Tensor] = {}

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        arrived, awaited = self._early | dict(tensors), []
        for unit, sources in self._awaited:
            if sources <= arrived.keys():
                self._names.load(TensorsInMemory({name: arrived.pop(name) for name in sources}), unit)
            else:
                awaited.append((unit, sources))
        # Keep the leftovers: they are parts of fused parameters whose other parts come in a later bucket.
        self._early = {name: tensor if name in self._early else tensor.clone() for name, tensor in arrived.items()}
        self._awaited = awaited

    def finish_refit(self) -> None:
        """No cache to invalidate."""

    def wake(self) -> None:
        """Nothing to restore: the KV cache is allocated for each batch."""

    def readable(self) -> dict[str, torch.Tensor]:
        return dict(self._names.to_stored(dict(self._model.named_parameters())))


def _decoder(model: PreTrainedModel, has_plain_attention: bool) -> tuple[Decoder, str | None]:
    """The decoder and its attention implementation. On a GPU, a fused kernel gains more than sharing the prompt."""
    if not has_plain_attention:
        return _RowDecoder(model), None
    if model.device.type == "cpu":
        return _GroupDecoder(model), group_cache.IMPLEMENTATION
    return _RowDecoder(model), decode_attention.IMPLEMENTATION


def _shifts(model: PreTrainedModel, requests: Sequence[Request]) -> torch.Tensor:
    return torch.tensor([[position_shift(model, r.prompt_ids, r.pixels)] for r in requests], device=model.device)


class _ModelDecoder:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.device = model, model.device
        self._logits = torch.empty(0)

    def draw(self, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        return sample(self._logits, draws, sampling)

    def experts(self, rows: int, tokens: int) -> torch.Tensor:
        return routers_of(self._model).latest(rows * tokens).unflatten(0, (rows, tokens))


class _GroupDecoder(_ModelDecoder):
    def begin(self, prompts: torch.Tensor, mask: torch.Tensor, sampling: Sampling, requests: Sequence[Request]) -> None:
        self._cache = group_cache.GroupCache(mask, sampling.completions)
        with seeing(self._model, shown_in(requests, mask.shape[1])):
            self._forward(prompts, (mask.cumsum(1) - 1).clamp(min=0))
        self._shifts = _shifts(self._model, requests)

    def keep(self, rows: torch.Tensor) -> None:
        self._cache.keep(rows)
        self._logits, self._shifts = self._logits[rows], self._shifts[rows]

    def advance(self, tokens: torch.Tensor) -> None:
        self._forward(tokens[:, None], self._cache.next_positions() + self._shifts)

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        options = {"use_cache": False, "logits_to_keep": 1, "group_cache": self._cache}
        self._logits = self._model(input_ids=ids, position_ids=positions, **options).logits[:, -1]


class _RowDecoder(_ModelDecoder):
    """Decodes with transformers' own KV cache, in which each row has a copy of its prompt."""

    _cache: Cache | None

    def begin(self, prompts: torch.Tensor, mask: torch.Tensor, sampling: Sampling, requests: Sequence[Request]) -> None:
        self._mask, self._cache, self._shifts = mask, None, _shifts(self._model, requests)
        with seeing(self._model, shown_in(requests, mask.shape[1])):
            self._forward(prompts, (mask.cumsum(1) - 1).clamp(min=0))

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
