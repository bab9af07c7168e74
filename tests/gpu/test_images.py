"""Images in the trainer and the torch generator, against transformers' own pass over one sequence."""

from collections import ChainMap
from dataclasses import replace

import pytest
import torch

from benchmarks.in_process import InProcessWorker
from gpu.generators import rollout, torch_generator
from gpu.generators.torch_decoders import RowDecoder
from gpu.models.megatron.acceptance import require_accepted
from gpu.trainers.fsdp import FsdpTrainer
from gpu.workers import ranks
from grpo.algorithm.rollouts import Sampling
from grpo.data.images import processor
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from tests.gpu.generator_checks import check_images, token_ids, with_images
from tests.gpu.test_trainer import gradient_of, relative_gap
from tests.support.needs import DEVICES
from tests.support.parts import made_up_groups, plain_loss, plain_model, plan_for, scored, whole_gradient
from tests.support.ranks import arrays
from tests.support.vision_models import VISION_KINDS


def groups_with_images(folder):
    tokenizer, problems = Tokenizer(folder, plan_for(folder).recipe.data), [a.problem for a in with_images()]
    first, second, _, fourth = made_up_groups()
    return [
        replace(group, prompt_ids=tokenizer.encode(problem), images=problem.images)
        for group, problem in zip((first, second, fourth), problems, strict=True)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", VISION_KINDS)
def test_the_gradient_equals_the_plain_one_as_trees_and_as_sequences(tiny, kind, device):
    groups, model = groups_with_images(tiny(kind)), plain_model(tiny(kind))
    plain_loss(model, groups).backward()
    assert all(parameter.grad.any() for parameter in model.get_encoder("image").parameters() if parameter.ndim > 1)
    plan = plan_for(tiny(kind), "trainer.activation_checkpointing=true", device=device)
    assert plan.architecture.mixing.why_no_trees is None
    trainer = FsdpTrainer(tiny(kind), plan)
    for trainer._packer.as_trees in (True, False):
        for trainer.microbatch_tokens in (1, 4096):
            assert relative_gap(gradient_of(trainer, groups), model) < 2e-4
            trainer.discard()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", VISION_KINDS)
def test_the_torch_generator_sees_what_the_trainer_sees(tiny, kind, device):
    check_images(tiny(kind), device, "algorithm.kl=0.1")


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_so_does_its_way_on_a_gpu_with_weights_of_its_own(tiny, kind, monkeypatch):
    monkeypatch.setattr(torch_generator.TorchGenerator, "_decoder", lambda own: RowDecoder(own._model, True))
    check_images(tiny(kind), "cpu", "generator.colocated=false", "model.lora.rank=4")


def started(folder, *settings):
    processor._shared.cache_clear()
    worker = InProcessWorker(folder, plan_for(folder, "optimizer={lr: 1e-2, weight_decay: 0.1}", *settings))
    worker.start_trainer(None, 0)
    worker.start_generator()
    return worker


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_vl"])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_processor_runs_once_a_prompt_and_the_tower_once_a_group(tiny, kind, frozen, monkeypatch):
    worker, calls = started(tiny(kind), f"model.freeze_vision={frozen}"), []
    tower, encode = worker._trainer.model.get_encoder("image"), processor.Processor.encode
    before = [parameter.clone() for parameter in tower.parameters()]
    tower.register_forward_hook(lambda *_: calls.append("tower"))
    monkeypatch.setattr(processor.Processor, "encode", lambda *given: calls.append("processor") or encode(*given))
    worker.train_on(1, scored(worker.generate_groups(0, with_images(), Sampling(6, 8, 1.0))))
    assert calls == ["processor"] * 2 + ["tower"] * 2 * 2
    assert all(map(torch.equal, before, tower.parameters())) == frozen


def test_past_the_limit_on_pixels_prompts_take_turns_and_the_trainer_processes_them_again(tiny, monkeypatch):
    expected = started(tiny("idefics3")).generate_groups(0, with_images(), Sampling(4, 8, 1.0))
    for module in (rollout, processor):
        monkeypatch.setattr(module, "PIXEL_BYTES_AT_ONCE", 1)
    worker = started(tiny("idefics3"))
    groups = worker.generate_groups(0, with_images(), Sampling(4, 8, 1.0))
    assert token_ids(groups) == token_ids(expected)
    assert worker.train_on(1, scored(groups))["logprob_error"] < 1.001
    assert len(worker._engine._tokenizer.processor._latest) == 1


def _gradient(own, folder, plan, shares):
    trainer = FsdpTrainer(folder, plan, own)
    trainer.accumulate(shares[own.rank])
    return arrays(whole_gradient(trainer).items())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "frozen"), [("idefics3", False), ("idefics3", True), ("qwen3_vl", False)])
def test_workers_with_images_with_text_and_with_nothing_give_one_gradient(tiny, on_ranks, kind, frozen, device):
    plan = plan_for(tiny(kind), f"model.freeze_vision={frozen}", "trainer.microbatch_tokens=250", device=device)
    first, text, third = groups = groups_with_images(tiny(kind))
    found = on_ranks(3, device, _gradient, tiny(kind), plan, [[text], [first, third], []])
    expected = _gradient(ranks.Ranks(), tiny(kind), plan, [groups])
    torch.testing.assert_close(dict(ChainMap(*found)), expected, atol=5e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        ("qwen2_vl", "generator={backend: megatron, colocated: false}", "cannot run this model, which is a qwen2_vl"),
        ("llama", "model.freeze_vision=true", "`model.freeze_vision` is for a model with a vision tower"),
    ],
)
def test_what_cannot_be_is_refused(tiny, kind, setting, message):
    with pytest.raises(BadInput, match=message):
        require_accepted(tiny(kind), plan_for(tiny(kind), setting), (), is_worker=False)
