from dataclasses import replace

import numpy as np
import pytest
import torch

from gpu.generators.protocol import Request
from gpu.generators.torch_generator import TorchGenerator
from gpu.models.transformers_model import load_model
from grpo.algorithm.rollouts import Sampling
from tests.gpu.generator_checks import TRUNCATIONS, check_generator
from tests.support.models import STOPS
from tests.support.needs import DEVICES
from tests.support.parts import plain_model, plan_for, samples_of

REQUESTS = [Request(np.arange(1, length), seed=100 * length) for length in (9, 4, 14)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "temperature"),
    [
        ("llama", 0.6),
        ("sliding", 0.6),
        *((kind, 1.0) for kind in ("llama", "moe", "recurrent", "gpt2", "no-arguments")),
    ],
)
def test_on_the_trainers_weights(tiny, kind, temperature, device):
    check_generator(tiny(kind), device, f"rollout.temperature={temperature}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", TRUNCATIONS)
def test_with_top_p_and_top_k(tiny, sampling, device):
    check_generator(tiny(), device, sampling)


@pytest.mark.parametrize("kind", ["own-mask", "no-arguments"])
def test_a_model_whose_attention_cannot_be_replaced_is_known(tiny, kind):
    assert plan_for(tiny(kind)).architecture.mixing.why_no_trees == "its attention cannot be replaced"


@pytest.mark.parametrize("kind", ["llama", "qwen3", "moe"])
def test_on_its_own_weights(tiny, kind):
    check_generator(tiny(kind), "cpu", "generator.colocated=false")


def test_each_prompt_is_read_once_and_finished_rows_leave_the_batch(tiny):
    model, shapes = plain_model(tiny()), []
    generator = TorchGenerator(model, tiny(), 256)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    groups = samples_of(generator, REQUESTS, Sampling(8, 20, 1.0), STOPS)
    lengths = [len(sample.ids) for samples in groups for sample in samples]
    assert shapes == [(1, 8 + 3 + 13), *((sum(length > at for length in lengths), 1) for at in range(1, max(lengths)))]


def test_samples_do_not_depend_on_the_batch(tiny):
    def sampled(max_batch):
        groups = samples_of(
            TorchGenerator(plain_model(tiny()), tiny(), max_batch), REQUESTS, Sampling(4, 12, 1.0), STOPS
        )
        return [[sample.ids.tolist() for sample in samples] for samples in groups]

    assert sampled(4) == sampled(256)


def test_tokens_come_as_often_as_their_probability_says(tiny):
    model, request = plain_model(tiny()), REQUESTS[0]
    (samples,) = samples_of(TorchGenerator(model, tiny(), 20000), [request], Sampling(20000, 1, 0.5))
    expected = (model(torch.tensor(request.prompt_ids)[None]).logits[0, -1] / 0.5).softmax(-1).detach().numpy()
    counted = np.bincount([sample.ids[0] for sample in samples], minlength=len(expected)) / len(samples)
    assert np.abs(counted - expected).max() < 0.01 < expected.max() / 3


@pytest.mark.parametrize("kind", ["llama", "moe", "gpt2", "twice"])
def test_a_shared_prompt_gives_what_a_copy_for_each_row_gives(tiny, kind):
    """The latter is the GPU's way. The completions outgrow the shared cache's first room, and end one by one."""

    def sampled(shares_prompts):
        generator = TorchGenerator(load_model(tiny(kind), plan_for(tiny(kind))), tiny(kind), 256)
        generator._shares_prompts &= shares_prompts
        return [s for samples in samples_of(generator, REQUESTS, Sampling(5, 80, 1.0), STOPS[:6]) for s in samples]

    shared = sampled(True)
    assert min(len(s.ids) for s in shared) < 20 < 64 < max(len(s.ids) for s in shared)
    for ours, theirs in zip(shared, sampled(False), strict=True):
        np.testing.assert_array_equal(ours.ids, theirs.ids)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "twice"])
def test_requests_that_join_a_running_batch_get_what_they_would_alone(tiny, kind):
    generator, sampling = (
        TorchGenerator(load_model(tiny(kind), plan_for(tiny(kind))), tiny(kind), 7),
        Sampling(3, 50, 1.0),
    )
    branches = [Request(np.r_[1:9, 20 : 20 + more], seed=more, limit=5 + more, shared=8) for more in (0, 40, 3)]
    requests = [*REQUESTS, *branches, *REQUESTS[::-1]]
    alone = [samples_of(generator, [request], sampling, STOPS[:6])[0] for request in requests]
    stream, found = generator.stream(replace(sampling, may_pause=True), frozenset(STOPS[:6])), {}
    for at, request in enumerate(requests):
        copies = 1 if request.shared else 3
        stream.add(replace(request, copies=copies), [(at, copy) for copy in range(copies)])
        found |= {} if request.shared else stream.advance()
    while stream.is_busy:
        found |= stream.advance()
    assert len(found) == 21 and 4 < stream.tokens / stream.steps <= 7
    for (at, copy), sample in found.items():
        np.testing.assert_array_equal(sample.ids, alone[at][copy].ids)
        np.testing.assert_allclose(sample.logprobs, alone[at][copy].logprobs, atol=1e-4)
