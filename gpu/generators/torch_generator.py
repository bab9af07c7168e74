"""The `torch` backend: samples from any transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from checkpoints.tensor_files import SafetensorsFolder, TensorsInMemory
from checkpoints.tensor_names import TensorNames
from gpu.generators.continuous_batch import ContinuousBatch
from gpu.generators.decoding import Batch, decode
from gpu.generators.protocol import Request, Sample, Stream
from gpu.generators.torch_decoders import GroupDecoder, RowDecoder
from gpu.generators.waves import Waves
from gpu.models.cpu_linear import packed_weights
from gpu.models.routers import routers_of
from gpu.models.token_mixing import survey_mixing
from gpu.models.transformers_model import attention
from grpo.algorithm.rollouts import Sampling
from grpo.errors import PermanentError


class TorchGenerator:
    def __init__(self, model: PreTrainedModel, model_folder: Path, max_batch: int) -> None:
        self._model, self._folder, self._max_batch = model, model_folder, max_batch
        self._has_plain_attention = survey_mixing(model.config).is_plain_attention
        # On a GPU, a fused kernel gains more than sharing the prompt.
        self._shares_prompts = self._has_plain_attention and model.device.type == "cpu"

    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream:
        if sampling.may_pause and self._shares_prompts:
            return ContinuousBatch(
                lambda: Batch(self._decoder(), sampling, stop_ids),
                self._max_batch,
                in_use=partial(packed_weights, self._model),
                in_a_pass=partial(self._decoding, sampling),
            )
        return Waves(partial(self._generate, sampling=sampling, stop_ids=stop_ids))

    def _generate(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> list[list[Sample]]:
        """Out of memory, halves the batch size for the rest of the run. Random streams do not depend on the batch."""
        copies = [request.copies for request in requests]
        while True:
            try:
                with self._decoding(sampling), packed_weights(self._model):
                    return decode(self._decoder, requests, sampling, stop_ids, self._max_batch)
            except torch.OutOfMemoryError as error:
                rows = min(self._max_batch, sum(copies))
                if rows < 2 * max(copies):
                    raise PermanentError(
                        f"The GPU is out of memory even for the {max(copies)} completions of one prompt. "
                        f"Lower `max_new_tokens`, or use vLLM. {error}"
                    ) from None
                self._max_batch = rows // 2

    def _decoder(self) -> GroupDecoder | RowDecoder:
        return GroupDecoder(self._model) if self._shares_prompts else RowDecoder(self._model, self._has_plain_attention)

    @cached_property
    def _attention(self) -> str | None:
        return self._decoder().attention

    @contextmanager
    def _decoding(self, sampling: Sampling) -> Iterator[None]:
        model = self._model
        decoding = attention(model, self._attention) if self._attention else nullcontext()
        recording = routers_of(model).recording() if sampling.records_experts else nullcontext()
        # The trainer may have compiled these layers, and decoding has a new shape at every token.
        with torch.inference_mode(), torch.compiler.set_stance("force_eager"), decoding, recording:
            yield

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
