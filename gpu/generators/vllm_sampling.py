"""Samples on vLLM's engine core. Its front end makes several objects for every token, while the GPU waits."""

from collections.abc import Sequence

import numpy as np
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.v1.engine import FinishReason
from vllm.v1.engine.llm_engine import LLMEngine

from gpu.generators.protocol import Request, Sample
from grpo.rollouts import Sampling


def sample_on(
    engine: LLMEngine, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int], call: int
) -> list[list[Sample]]:
    """`call` keeps the names apart from those of the last call, some of whose passes may still be under way."""
    groups = [[f"{call}-{at}-{copy}" for copy in range(sampling.completions)] for at in range(len(requests))]
    for request, names in zip(requests, groups, strict=True):
        prompt = tokens_input(request.prompt_ids.tolist())
        for copy, name in enumerate(names):
            parameters = _parameters(sampling, request.seed + copy, stop_ids)
            checked = engine.input_processor.process_inputs(name, prompt, parameters, ("generate",))
            engine.engine_core.add_request(checked)
    drawn: dict[str, tuple[list[int], list[float]]] = {name: ([], []) for names in groups for name in names}
    unfinished = len(drawn)
    while unfinished:
        for output in engine.engine_core.get_output().outputs:
            ids, logprobs = drawn[output.request_id]
            if output.new_token_ids:  # One at a time, as speculation is refused.
                ids += output.new_token_ids
                logprobs.append(output.new_logprobs.logprobs.item())
            if output.finish_reason is not None:
                if output.finish_reason not in (FinishReason.STOP, FinishReason.LENGTH):
                    raise RuntimeError(f"vLLM gave a completion up, with the reason `{output.finish_reason}`.")
                unfinished -= 1
    return [
        [Sample(np.array(ids, np.int32), np.array(logprobs, np.float32)) for ids, logprobs in map(drawn.pop, names)]
        for names in groups
    ]


def _parameters(sampling: Sampling, seed: int, stop_ids: frozenset[int]) -> SamplingParams:
    return SamplingParams(
        seed=seed,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k or 0,
        max_tokens=sampling.max_new_tokens,
        stop_token_ids=sorted(stop_ids),
        logprobs=0,
        detokenize=False,
        skip_clone=True,
    )
