"""Drives vLLM's engine core directly. The front end builds several objects per token while the GPU waits."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine import FinishReason
from vllm.v1.engine.llm_engine import LLMEngine

from gpu.generators.protocol import Request, Sample, SampleId
from gpu.generators.vllm_images import prompt_with_images
from grpo.algorithm.rollouts import Sampling


class VllmStream:
    patience = 0.0

    def __init__(
        self,
        engine: LLMEngine,
        sampling: Sampling,
        stop_ids: frozenset[int],
        names: Iterator[int],
        expert_layers: Sequence[int],
    ) -> None:
        """`names` yields request ids. Streams share it, as the previous stream's passes may still be in flight."""
        self._engine, self._sampling, self._stop_ids, self._names = engine, sampling, sorted(stop_ids), names
        self._drawn: dict[str, tuple[SampleId, list[int], list[float]]] = {}
        self._expert_layers, self._experts = list(expert_layers), defaultdict[str, list[np.ndarray]](list)
        self.steps = self.tokens = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._drawn)

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        ids = request.prompt_ids.tolist()
        prompt = prompt_with_images(ids, request.pixels) if request.pixels else tokens_input(ids)
        for copy, sample_id in enumerate(sample_ids):
            name, parameters = str(next(self._names)), self._parameters(request, copy)
            checked = self._engine.input_processor.process_inputs(name, prompt, parameters, ("generate",))
            self._engine.engine_core.add_request(checked)
            self._drawn[name] = sample_id, [], []

    def advance(self) -> dict[SampleId, Sample]:
        finished, step = {}, self._engine.engine_core.get_output()
        drawn = sum(len(output.new_token_ids) for output in step.outputs)
        self.steps, self.tokens = self.steps + bool(drawn), self.tokens + drawn
        for at, output in enumerate(step.outputs):
            sample_id, ids, logprobs = self._drawn[output.request_id]
            if output.new_token_ids:  # Always one token: speculative decoding is not allowed.
                ids += output.new_token_ids
                logprobs.append(_logprob(step, at))
            if self._sampling.records_experts and output.routed_experts is not None:
                self._experts[output.request_id].append(output.routed_experts[:, self._expert_layers])
            if output.finish_reason is not None:
                if output.finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
                    raise RuntimeError(f"vLLM gave a completion up, with the reason `{output.finish_reason}`.")
                del self._drawn[output.request_id]
                experts = (
                    np.concatenate(self._experts.pop(output.request_id)) if self._sampling.records_experts else None
                )
                finished[sample_id] = Sample(np.array(ids, np.int32), np.array(logprobs, np.float32), experts)
        return finished

    def drawn(self) -> dict[SampleId, Sample]:
        return {
            sample_id: Sample(np.array(ids, np.int32), np.array(logprobs, np.float32), is_paused=True)
            for sample_id, ids, logprobs in self._drawn.values()
        }

    def abort(self) -> None:
        client: Any = self._engine.engine_core
        client.abort_requests(list(self._drawn))
        # A pass may still be in flight, and must not meet a sleep or a refit.
        while client.engine_core.scheduler.has_requests() or client.engine_core.batch_queue:
            client.get_output()
        self._drawn.clear()
        self._experts.clear()

    def _parameters(self, request: Request, copy: int) -> SamplingParams:
        return SamplingParams(
            seed=request.seed + copy,
            temperature=self._sampling.temperature,
            top_p=self._sampling.top_p,
            top_k=self._sampling.top_k or 0,
            max_tokens=request.limit_in(self._sampling),
            stop_token_ids=self._stop_ids,
            logprobs=0,
            detokenize=False,
            skip_clone=True,
        )


def _logprob(step: Any, at: int) -> float:
    """vLLM 0.26 has it in each output, and later releases in one array for the step."""
    if packed := getattr(step, "packed_logprobs", None):
        return float(packed.logprobs[packed.cu_num_generated_tokens[at], 0])
    return float(step.outputs[at].new_logprobs.logprobs.item())
