"""FSDP2 between real processes."""

from collections import ChainMap

import pytest
import torch

from checkpoints.saving import write_share
from checkpoints.tensor_files import join_dcp
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.step import train_step
from gpu.workers import ranks
from grpo.algorithm.batch import worker_shares
from tests.gpu.test_trainer import as_sampled
from tests.support.needs import DEVICES
from tests.support.parts import made_up_groups, plan_for, whole_gradient
from tests.support.ranks import arrays

pytestmark = pytest.mark.slow

SETTINGS = ("algorithm={kl: 0.1, updates: 2}", "trainer.microbatch_tokens=30", "optimizer={lr: 1e-2, eps: 1e-3}")


def _gradient(own, folder, plan, shares):
    trainer = FsdpTrainer(folder, plan, own)
    trainer.accumulate(shares[own.rank])
    held = sum(master.numel() for master in trainer.optimizer.masters.values())
    return arrays(whole_gradient(trainer).items()), trainer.apply(0.0), held


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "moe", "router-bias", "renamed-bias", "recurrent"])
def test_one_two_and_three_workers_give_one_gradient_with_skewed_and_empty_shares(tiny, on_ranks, kind, device):
    plan, groups = (
        plan_for(tiny(kind), *SETTINGS, "trainer.activation_checkpointing=true", device=device),
        made_up_groups(),
    )
    expected, update, whole = _gradient(ranks.Ranks(), tiny(kind), plan, [groups])
    for shares in ([groups[:1], groups[1:]], [groups[1:], [], groups[:1]]):
        results = on_ranks(len(shares), device, _gradient, tiny(kind), plan, shares)
        torch.testing.assert_close(dict(ChainMap(*(found for found, _, _ in results))), expected, atol=2e-5, rtol=1e-3)
        for _, theirs, held in results:
            assert vars(theirs) == pytest.approx(vars(update), rel=1e-4, abs=1e-6)
            assert held < 1.4 * whole / len(shares)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt-oss", "qwen3.5-moe"])
def test_so_do_two_workers_from_a_makers_own_files(family_model, on_ranks, family, device):
    folder, groups = family_model(family), made_up_groups()
    plan = plan_for(folder, "trainer={microbatch_tokens: 60, activation_checkpointing: true}", device=device)
    expected, *_ = _gradient(ranks.Ranks(), folder, plan, [groups])
    results = on_ranks(2, device, _gradient, folder, plan, [groups[:1], groups[1:]])
    torch.testing.assert_close(dict(ChainMap(*(found for found, _, _ in results))), expected, atol=1e-4, rtol=1e-3)


def _step(own, folder, plan, groups, restore_from, save_to):
    trainer = FsdpTrainer(folder, plan, own)
    if restore_from:
        trainer.restore(restore_from)
    recipe = plan.recipe.model_copy(update={"trainer": plan.recipe.trainer.model_copy(update={"workers": own.size})})
    shares = worker_shares(as_sampled(groups, trainer), recipe)
    train_step(trainer, shares[own.rank], 1, plan)
    snapshot = trainer.snapshot()
    write_share(snapshot, save_to, own.rank)
    return arrays(trainer.weights()), sum(tensor.numel() for tensor in snapshot.weights.values())


def _distance(one, other):
    return sum(float(((one[name] - other[name]) ** 2).sum()) for name in one) ** 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "extra"),
    [("llama", "trainer.optimizer_offload=true"), ("moe", "seed=0"), ("fp32-router", "model.dtype=bfloat16")],
)
def test_a_checkpoint_resumes_on_another_number_of_workers(tiny, on_ranks, tmp_path, kind, extra, device):
    plan, results = plan_for(tiny(kind), *SETTINGS, extra, device=device), []
    for sizes in ((1, 1, 1), (2, 3, 1)):
        saved = None
        for step, size in enumerate(sizes):
            earlier, saved = saved, tmp_path / f"{sizes[0]}-{step}"
            arguments = tiny(kind), plan, made_up_groups(), earlier, saved
            found = on_ranks(size, device, _step, *arguments) if size > 1 else [_step(ranks.Ranks(), *arguments)]
            whole = sum(values.size for values in found[0][0].values())
            assert size == 1 or max(held for _, held in found) < 0.7 * whole
            for part in ("weights", "optimizer"):
                join_dcp(saved / part, size)
        results.append(found[0][0])
    if "bfloat16" not in extra:
        torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    # Adam turns bfloat16's rounding into a whole step of the odd weight, and which one depends on the processor.
    start = arrays(FsdpTrainer(tiny(kind), plan, ranks.Ranks()).weights())
    assert _distance(*results) < 0.2 * _distance(start, results[0])
