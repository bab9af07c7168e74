"""What must hold for every generator. Functions, so that vLLM's tests can run them in a process of its own."""

import numpy as np
import pytest
import torch

from gpu.model_worker import ModelWorker
from grpo.errors import RefitFailed
from grpo.rollouts import Sampling
from tests.support.models import STOPS
from tests.support.parts import assignments, plain_logprobs, plain_model, plan_for, refit, scored

# Long enough to fill blocks of a prefix cache.
LONG_PROMPTS = assignments(text="Tell me all about it. " * 6)
TRUNCATIONS = ["rollout.top_p=0.7", "rollout={top_k: 40, top_p: 0.9, temperature: 0.7}"]


def token_ids(groups):
    return [tuple(c.ids) for group in groups for c in group.completions]


def check_generator(folder, device, *overrides):
    plan = plan_for(folder, "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05", *overrides, device=device)
    trainer = ModelWorker(folder, plan)
    generator = trainer if plan.shares_weights else ModelWorker(folder, plan)
    trainer.start_trainer(None, 0)
    generator.start_generator()
    _samples_properly(generator, plan, folder)
    _follows_the_trainer(trainer, generator, plan, folder)
    if not plan.shares_weights:
        _catches_bad_refits(trainer, generator, plan)


def _sampling(plan):
    rollout = plan.recipe.rollout
    return Sampling(6, rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k)


def _plain(model, group, completion, plan):
    rollout = plan.recipe.rollout
    return (
        plain_logprobs(model, group.prompt_ids, completion.ids, rollout.temperature, rollout.top_p, rollout.top_k)
        .detach()
        .numpy()
    )


def _samples_properly(generator, plan, folder):
    sampling, model = _sampling(plan), plain_model(folder)
    groups = generator.generate(0, LONG_PROMPTS, sampling)
    assert token_ids(groups) == token_ids(generator.generate(0, LONG_PROMPTS, sampling))
    assert len(set(token_ids(groups))) > 12, "the model's own generation config must not make sampling greedy"
    for group in groups:
        for c in group.completions:
            assert not set(c.ids[:-1]) & set(STOPS)
            assert c.truncated == (c.ids[-1] not in STOPS)
            assert not c.truncated or len(c.ids) == sampling.max_new_tokens
            expected = _plain(model, group, c, plan)
            np.testing.assert_allclose(c.logprobs, expected, atol=1e-3)
    assert len({ids[-1] for ids in token_ids(groups)} & set(STOPS)) > 1
    (greedy,) = generator.generate(0, LONG_PROMPTS[:1], Sampling(1, 1, 0.0))
    assert greedy.completions[0].ids[0] == model(torch.tensor(greedy.prompt_ids)[None].long()).logits[0, -1].argmax()


def _follows_the_trainer(trainer, generator, plan, folder):
    base = plain_model(folder)
    for step in (1, 2, 3, 4):
        groups = scored(generator.generate(step - 1, LONG_PROMPTS, _sampling(plan)))
        if not plan.shares_weights:
            generator.sleep()
        assert trainer.train(step, [groups])["logprob_error"] < 1.001
        first = groups[0].completions[0]
        from_base = _plain(base, groups[0], first, plan)
        assert (np.abs(first.logprobs - from_base).max() > 0.05) == (step > 1)
        if not plan.shares_weights:
            assert refit(trainer, generator, step) > 3


def _catches_bad_refits(trainer, generator, plan):
    trainer.train(5, [scored(generator.generate(4, LONG_PROMPTS, _sampling(plan)))])
    with pytest.raises(RefitFailed, match="holds version 4 of the weights, and version 5 is needed"):
        generator.generate(5, LONG_PROMPTS, _sampling(plan))

    engine = generator._generator
    engine.begin_refit = engine.load = engine.finish_refit = lambda *_: None
    with pytest.raises(RefitFailed, match="differ from the trainer's"):
        refit(trainer, generator, 5)
    del engine.begin_refit, engine.load, engine.finish_refit

    if plan.generator == "vllm":
        load = engine.load
        engine.load = lambda tensors: load([(name, t) for name, t in tensors if name != "model.norm.weight"])
        with pytest.raises(RefitFailed, match=r"did not reach these parameters of vLLM: model\.norm\.weight"):
            refit(trainer, generator, 5)
        del engine.load

    # One part of what the engine may hold as a single fused parameter.
    withheld = "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(RefitFailed, match=f"never reached the generator: {withheld}"):
        refit(trainer, generator, 5, lambda slots: [slot for slot in slots if slot.name != withheld])
