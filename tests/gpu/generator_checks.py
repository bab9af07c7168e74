"""What must hold for every generator. Functions, so that vLLM's tests can run them in a process of its own."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.in_process import InProcessWorker
from grpo.algorithm.rollouts import Sampling
from grpo.config.user_code import CodeReader
from grpo.errors import RefitFailed
from grpo.turns.code import TurnCode
from tests.support.models import STOPS
from tests.support.parts import assignments, plain_logprobs, plain_model, plan_for, refit, scored
from tests.support.vision_models import IMAGE_ID, noise, saved

# Long enough to fill blocks of a prefix cache.
LONG_PROMPTS = assignments(text="Tell me all about it. " * 6)
TRUNCATIONS = ["rollout.top_p=0.7", "rollout={top_k: 40, top_p: 0.9, temperature: 0.7}"]


def token_ids(groups):
    return [tuple(c.ids) for group in groups for c in group.completions]


def with_images():
    """One image, none, and two of other shapes in the midst of the text."""
    first, second, third = LONG_PROMPTS
    pair = saved(noise(1, 40, 16)), saved(noise(2, 30, 30))
    return [
        replace(first, problem=replace(first.problem, images=(saved(noise(0)),))),
        second,
        replace(third, problem=replace(third.problem, prompt="Is <image> like <image>?", images=pair)),
    ]


def _started(folder, device, *overrides):
    plan = plan_for(
        folder, "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05", *overrides, device=device, longest_prompt=512
    )
    trainer = InProcessWorker(folder, plan)
    generator = trainer if plan.shares_weights else InProcessWorker(folder, plan)
    trainer.start_trainer(None, 0)
    generator.start_generator(code=TurnCode.read(plan.recipe, CodeReader(Path())))
    return trainer, generator, plan


def check_images(folder, device, *overrides):
    trainer, generator, plan = _started(folder, device, *overrides)
    groups = _follows_the_trainer(trainer, generator, plan, folder, with_images())
    assert [len(group.images) for group in groups] == [1, 0, 2]
    assert any(IMAGE_ID in c.ids for group in groups for c in group.completions), "which must stay a token like any"


def check_parity(folder, device, *overrides):
    trainer, generator, plan = _started(folder, device, "data.chat_template=false", *overrides)
    sampling = Sampling(3, 12, 1.0, records_experts=plan.recipe.rollout.router_replay)
    for step in (1, 2):
        groups = scored(generator.generate_groups(step - 1, LONG_PROMPTS[:2], sampling))
        first, sampled = groups[0], groups[0].completions[0]
        assert (np.abs(sampled.logprobs - _plain(plain_model(folder), first, sampled, plan)).max() < 1e-3) == (
            step == 1
        )
        if not plan.shares_weights:
            generator.sleep()
        metrics = trainer.train_on(step, groups)
        assert metrics["logprob_error"] < 1.001
        assert not sampling.records_experts or (
            groups[0].prompt_experts is not None and metrics["router_mismatch"] < 0.01
        )
        if not plan.shares_weights:
            refit(trainer, generator, step)


def check_episodes(folder, device, *overrides):
    world = [
        "tools=tests.support.environments:add",
        "environment=tests.support.environments:Counting",
        "turns.max_reply_tokens=12",
    ]
    trainer, generator, plan = _started(
        folder, device, *world, "rollout={max_new_tokens: 150, top_p: 0.95}", *overrides
    )
    with closing(generator._engine.environments):
        completions = [c for g in _follows_the_trainer(trainer, generator, plan, folder) for c in g.completions]
    assert max(c.episode.turns for c in completions) >= 3
    assert sum(c.episode.calls - c.episode.errors for c in completions) > 3
    assert max(len(c.ids) for c in completions) <= 150


def check_generator(folder, device, *overrides):
    trainer, generator, plan = _started(folder, device, *overrides)
    _samples_properly(generator, plan, folder)
    _follows_the_trainer(trainer, generator, plan, folder)
    if not plan.shares_weights:
        _catches_bad_refits(trainer, generator, plan)


def _sampling(plan):
    rollout = plan.recipe.rollout
    return Sampling(6, rollout.max_new_tokens, rollout.temperature, rollout.top_p, rollout.top_k)


def _plain(model, group, completion, plan):
    rollout = plan.recipe.rollout
    sampling = rollout.temperature, rollout.top_p, rollout.top_k
    return plain_logprobs(model, group.prompt_ids, completion.ids, *sampling, group.images).detach().numpy()


def _samples_properly(generator, plan, folder):
    sampling, model = _sampling(plan), plain_model(folder)
    groups = generator.generate_groups(0, LONG_PROMPTS, sampling)
    assert token_ids(groups) == token_ids(generator.generate_groups(0, LONG_PROMPTS, sampling))
    assert len(set(token_ids(groups))) > 12, "the model's own generation config must not make sampling greedy"
    for group in groups:
        for c in group.completions:
            assert not set(c.ids[:-1]) & set(STOPS)
            assert c.truncated == (c.ids[-1] not in STOPS)
            assert not c.truncated or len(c.ids) == sampling.max_new_tokens
            expected = _plain(model, group, c, plan)
            np.testing.assert_allclose(c.logprobs, expected, atol=1e-3)
    assert len({ids[-1] for ids in token_ids(groups)} & set(STOPS)) > 1
    (greedy,) = generator.generate_groups(0, LONG_PROMPTS[:1], Sampling(1, 1, 0.0))
    assert greedy.completions[0].ids[0] == model(torch.tensor(greedy.prompt_ids)[None].long()).logits[0, -1].argmax()


def _follows_the_trainer(trainer, generator, plan, folder, prompts=LONG_PROMPTS):
    """Returns the first step's groups."""
    base, steps = plain_model(folder), []
    for step in (1, 2, 3, 4):
        groups = scored(generator.generate_groups(step - 1, prompts, _sampling(plan)))
        steps.append(groups)
        if not plan.shares_weights:
            generator.sleep()
        assert trainer.train_on(step, groups)["logprob_error"] < 1.001
        # transformers' own pass would take a sampled image token for an image.
        plain = [(g, c) for g in groups for c in g.completions[:2] if not (g.images and IMAGE_ID in c.ids)]
        from_base = max(np.abs(c.logprobs - _plain(base, g, c, plan))[c.loss_mask].max() for g, c in plain)
        assert from_base > 0.05 if step > 1 else from_base < 1e-3
        if not plan.shares_weights:
            assert refit(trainer, generator, step) > 3
    return steps[0]


def _catches_bad_refits(trainer, generator, plan):
    trainer.train_on(5, scored(generator.generate_groups(4, LONG_PROMPTS, _sampling(plan))))
    with pytest.raises(RefitFailed, match="holds version 4 of the weights, and version 5 is needed"):
        generator.generate_groups(5, LONG_PROMPTS, _sampling(plan))

    engine = generator._engine.generator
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
