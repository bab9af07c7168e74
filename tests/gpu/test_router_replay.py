"""The generator's choices of experts, recorded and replayed."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from checkpoints.journal.columns import optional_columns, to_group, to_table
from checkpoints.tensor_names import empty_model
from gpu.generators.routing_record import RoutingRecord
from gpu.models.routers import require_replayable
from gpu.trainers.step import train_step
from gpu.workers.backends import new_generator, new_trainer
from gpu.workers.ranks import Ranks
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.batch import worker_shares
from grpo.algorithm.packing import pack, packed_experts, tree_of
from grpo.algorithm.rollouts import Sampling
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput, PermanentError
from tests.gpu.test_megatron import split_plan
from tests.gpu.test_trainer import gradient_of
from tests.support.needs import DEVICES, require_module
from tests.support.parts import assignments, plan_for, roll_out, scored
from tests.support.ranks import arrays

REPLAY = "rollout.router_replay=true"
RECORDING = Sampling(4, 24, 1.0, records_experts=True)


def sampled(folder, plan, trainer=None, prompts=3):
    generator = new_generator(folder, plan, (), GroupRank(), trainer)
    return scored(roll_out(generator, Tokenizer(folder, plan.recipe.data), assignments(prompts), RECORDING))


def without_experts(groups):
    return [replace(group, prompt_experts=None) for group in groups]


def tokens_with_other_experts(trainer, groups, given):
    """By what the layers of experts are handed, which the replay's own code has no part in."""
    handed, trees = [], [tree_of(group) for group in groups]
    layers = [module for name, module in trainer.model.named_modules() if name.endswith(".experts")]
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: handed.append(inputs[1].cpu())) for layer in layers]
    trainer.logprobs(given)
    for hook in hooks:
        hook.remove()
    ends = np.cumsum([0, *(tree.tokens for tree in trees)])
    expected = packed_experts(trees, ends[:-1], len(pack(trees).ids))
    return int((np.sort(torch.stack(handed, 1).numpy()[: ends[-1]]) != np.sort(expected)).any((1, 2)).sum())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3-moe", "qwen3.5-moe", "deepseek-v3", "glm4-moe", "gpt-oss", "gemma4-moe"])
def test_no_tokens_experts_differ_where_some_do_without_it(family_model, family, device):
    folder = family_model(family)
    require_replayable(empty_model(folder))
    groups = sampled(folder, plan_for(folder, REPLAY, "model.dtype=bfloat16", device=device), prompts=8)
    plan = plan_for(folder, REPLAY, "trainer={microbatch_tokens: 65536, activation_checkpointing: true}", device=device)
    trainer = new_trainer(folder, plan, Ranks())
    assert tokens_with_other_experts(trainer, groups, without_experts(groups)) > 0
    assert tokens_with_other_experts(trainer, groups, groups) == 0
    differing, replayed = trainer.routers.take_counts()
    assert 0 < differing < 0.2 * replayed
    routers = [
        g
        for name, g in gradient_of(trainer, groups).items()
        if name.endswith(("gate.weight", "router.weight", "router.proj.weight"))
    ]
    assert routers and all(gradient.any() for gradient in routers)


def test_replaying_a_routers_own_choices_changes_no_gradient(tiny):
    plan = plan_for(tiny("moe"), REPLAY, "trainer.microbatch_tokens=50")
    trainer = new_trainer(tiny("moe"), plan, Ranks())
    groups = sampled(tiny("moe"), plan, trainer)
    expected = gradient_of(trainer, without_experts(groups))
    trainer.discard()
    torch.testing.assert_close(gradient_of(trainer, groups), expected)
    assert trainer.routers.take_counts()[0] == 0


def test_the_journal_holds_a_byte_for_each_choice(tiny):
    group, *_ = sampled(tiny("moe"), plan_for(tiny("moe"), REPLAY))
    table = to_table(group, optional_columns(group), ())
    read = to_group(table, 0)
    np.testing.assert_array_equal(read.prompt_experts, group.prompt_experts)
    for ours, theirs, stored in zip(read.completions, group.completions, table["experts"].to_pylist(), strict=True):
        np.testing.assert_array_equal(ours.experts, theirs.experts)
        assert ours.experts.shape == (len(ours.ids) - 1, 2, 2) and len(stored) == 128 + ours.experts.size


def test_an_episodes_earlier_replies_keep_their_choices():
    record, first, second = RoutingRecord(), np.tile([0, 1], (5, 1, 1)), np.tile([2, 300], (9, 1, 1))
    for experts in (first, second):
        record.add(0, experts, prompt_tokens=3)
    assert record.of_prompt.tolist() == first[:3].tolist()
    assert record.of_completion(0).tolist() == [*first[3:].tolist(), *second[5:].tolist()]
    with pytest.raises(PermanentError, match="do not report which experts"):
        record.add(1, np.zeros_like(first), prompt_tokens=3)


@pytest.mark.parametrize(("kind", "message"), [("llama", "has none"), ("linear-router", "does not choose by top-k")])
def test_a_model_that_it_cannot_work_with_is_refused(tiny, kind, message):
    with pytest.raises(BadInput, match=message):
        require_replayable(empty_model(tiny(kind)))


def _sample_and_train(own, folder, plan, groups):
    trainer = new_trainer(folder, plan, own)
    recorded = sampled(folder, plan, trainer)
    metrics = train_step(trainer, worker_shares(groups, plan.recipe)[own.rank], 1, plan)
    moments = arrays((name, t) for name, t in trainer.snapshot().optimizer.items() if name.startswith("exp_avg/"))
    return recorded, metrics["router_mismatch"], moments


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "split", ["tensor_parallel: 2, expert_parallel: 2", "pipeline_parallel: 2", "context_parallel: 2"]
)
def test_megatron_records_and_replays_as_fsdp_does(tiny, on_ranks, split, device):
    require_module("megatron")
    folder = tiny("moe")
    settings = (
        REPLAY,
        "algorithm={max_logprob_gap: 9, kl: 0.1}",
        "trainer={microbatch_tokens: 60, activation_checkpointing: true}",
    )
    groups = sampled(folder, plan := plan_for(folder, *settings))
    # Experts that no router would choose, so that a token which gets another's shows in the gradient.
    shifted = [
        replace(g, completions=tuple(replace(c, experts=(c.experts + 1) % 4) for c in g.completions)) for g in groups
    ]
    _, mismatch, expected = _sample_and_train(Ranks(), folder, plan, shifted)
    plan = split_plan(folder, 2, split, *settings, "generator.backend=megatron", device=device)
    found = on_ranks(2, device, _sample_and_train, folder, plan, shifted)
    for ours, theirs in zip(found[0][0], groups, strict=True):
        np.testing.assert_array_equal(
            *(np.sort(packed_experts([t], [0], t.tokens)) for t in map(tree_of, (ours, theirs)))
        )
    assert 0.1 < mismatch == pytest.approx(found[0][1], abs=0.01)
    torch.testing.assert_close(found[0][2] | found[1][2], expected, atol=1e-6, rtol=1e-3)
