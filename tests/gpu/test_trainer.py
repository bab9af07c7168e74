from dataclasses import replace

import numpy as np
import pytest
import torch

from gpu.trainers import host_copies, tree_attention
from gpu.trainers.accumulation import Accumulation
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.rows import Packer
from gpu.trainers.step import train_step
from gpu.workers.ranks import Ranks
from grpo.algorithm.batch import worker_shares
from grpo.algorithm.objective import IDLE
from grpo.algorithm.packing import Tree
from grpo.errors import PermanentError, UnsoundStep
from tests.support.needs import DEVICES
from tests.support.parts import made_up_groups, plain_loss, plain_model, plan_for


def gradient_of(trainer, groups):
    """Normalised, as the optimizer gets it."""
    trainer.accumulate(groups)
    return {name: g.cpu() / trainer.stats.divisor for name, g in trainer.optimizer.gradients().items()}


def relative_gap(gradients, model):
    used = {name: p for name, p in model.named_parameters() if name in gradients or p.grad is not None}
    plain = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in used.items()}
    # The floor is for tensors whose gradient is thousands of times smaller than the others', and mostly rounding.
    return max(float((gradients[name] - g).norm() / (g.norm() + 1e-2)) for name, g in plain.items())


def as_sampled(groups, trainer):
    found = trainer.logprobs(groups)
    return [replace(g, completions=tuple(replace(c, logprobs=found[c]) for c in g.completions)) for g in groups]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "qwen3", "moe", "sliding", "recurrent", "chunked", "wide-heads", "gpt2"])
def test_gradient_equals_the_plain_one_at_any_microbatch_size(tiny, kind, device):
    groups, model = made_up_groups(), plain_model(tiny(kind))
    plain_loss(model, groups, temperature=0.6).backward()
    plan = plan_for(tiny(kind), "rollout.temperature=0.6", device=device)
    assert (plan.architecture.mixing.why_no_trees is None) == (kind != "chunked")
    trainer = FsdpTrainer(tiny(kind), plan)
    for trainer.microbatch_tokens in (1, 30, 64, 4096):
        assert relative_gap(gradient_of(trainer, groups), model) < 1e-4
        trainer.discard()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aggregation", ["sequence", "token"])
def test_gradient_with_kl_masks_and_recomputation(tiny, aggregation, device):
    settings = ["algorithm.kl=0.3", f"algorithm.aggregation={aggregation}", "trainer.activation_checkpointing=true"]
    trainer = FsdpTrainer(tiny(), plan_for(tiny(), *settings, "trainer.microbatch_tokens=40", device=device))
    groups, model = made_up_groups(), plain_model(tiny())
    groups[0].completions[3].loss_mask[4:9] = False
    with torch.no_grad():
        for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
            ours.copy_(theirs.mul_(1.1))
    loss = plain_loss(model, groups, by_token=aggregation == "token", reference=plain_model(tiny()), kl=0.3)
    loss.backward()
    assert relative_gap(gradient_of(trainer, groups), model) < 1e-4
    update = trainer.apply(0.0)
    assert update.kl > 1e-3
    assert update.loss == pytest.approx(loss.item(), abs=1e-5)


def test_long_branches_get_attention_calls_of_their_own(tiny, monkeypatch):
    monkeypatch.setattr(tree_attention, "_RUN_TOKENS", 7)
    groups, model = made_up_groups(), plain_model(tiny())
    plain_loss(model, groups).backward()
    assert relative_gap(gradient_of(FsdpTrainer(tiny(), plan_for(tiny())), groups), model) < 1e-4


@pytest.mark.parametrize(("budget", "prompts", "count"), [(1024, 8, 4), (400, 8, 4), (16384, 1, 1)])
def test_every_row_has_one_of_the_lengths_that_are_compiled_ahead(tiny, budget, prompts, count):
    packer, rng = Packer(plan_for(tiny(), f"rollout.prompts={prompts}"), Ranks()), np.random.default_rng(0)
    packer._flex, lengths = True, set()
    completions = [c for group in made_up_groups() for c in group.completions]
    for _ in range(10):
        trees = [Tree(np.ones(rng.integers(1, 257), int), tuple(rng.choice(completions, 8))) for _ in range(prompts)]
        lengths |= {packer.rows(batch, budget).ids.shape[1] for batch in packer.microbatches(trees, budget)}
    assert lengths <= set(packer.compiled_lengths(budget))
    assert len(packer.compiled_lengths(budget)) == count


def test_a_long_limit_compiles_nothing_more_ahead_and_long_rows_have_few_lengths(tiny):
    packer = Packer(plan_for(tiny(), "evaluate.max_new_tokens=1700"), Ranks())
    packer._flex = True
    assert list(packer.compiled_lengths(512)) == [128, 256, 384, 512]
    lengths = {
        n: packer.rows([Tree(np.ones(n, int), IDLE.trees[0].branches)], 512).ids.shape[1] for n in range(513, 2049, 97)
    }
    assert all(n <= length <= 1.25 * n for n, length in lengths.items())
    assert len(set(lengths.values())) == 8


def test_the_passes_that_compile_ahead_come_once_and_add_nothing(tiny):
    trainer, lengths = FsdpTrainer(tiny(), plan_for(tiny(), "algorithm.kl=0.3")), []
    trainer._packer.compiled_lengths = lambda budget: range(256, 513, 256)
    trainer.model.model.norm.weight.data.mul_(1.1)
    trainer.model.model.norm.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    updates = []
    for _ in range(2):
        trainer.accumulate(made_up_groups())
        updates.append(trainer.apply(0.0))
    assert lengths == [512, 256, lengths[-1], lengths[-1]]
    assert updates[0] == updates[1]


def test_groups_without_spread_get_no_backward_pass_but_still_count(tiny):
    trainer, groups = FsdpTrainer(tiny(), plan_for(tiny())), made_up_groups([(1, 0, 0, 0), (0.7, 0.7, 0.7, 0.7)])
    assert set(trainer.accumulate(groups)) == set(groups[0].completions)
    together = trainer.apply(0.0).grad_norm
    trainer.accumulate(groups[:1])
    assert together == pytest.approx(trainer.apply(0.0).grad_norm / 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload", ["false", "true"])
def test_updates_equal_torch_adamw_with_clipping(tiny, offload, device):
    settings = "optimizer={betas: [0.8, 0.9], eps: 1e-4, weight_decay: 0.1, max_grad_norm: 0.05}"
    trainer = FsdpTrainer(tiny(), plan_for(tiny(), settings, f"trainer.optimizer_offload={offload}", device=device))
    model = plain_model(tiny())
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    adamw = torch.optim.AdamW(
        [{"params": matrices}, {"params": others, "weight_decay": 0}], 1e-3, (0.8, 0.9), 1e-4, 0.1
    )
    for groups in (made_up_groups(), made_up_groups([(1, 1, 1, 1)]), made_up_groups()):
        adamw.zero_grad()
        plain_loss(model, groups).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        adamw.step()
        trainer.accumulate(groups)
        assert trainer.apply(1e-3).grad_norm == pytest.approx(float(norm), rel=1e-3)
    for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, atol=2e-6, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_in_bfloat16_a_weight_of_one_moves_at_a_tiny_rate(tiny, device):
    trainer = FsdpTrainer(tiny(), plan_for(tiny(), "model.dtype=bfloat16", device=device))
    before = trainer.snapshot().weights
    # The masters keep what bfloat16 would round away.
    assert torch.equal(before["model.embed_tokens.weight"], plain_model(tiny()).lm_head.weight)
    trainer.accumulate(made_up_groups())
    trainer.apply(1e-6)
    moved = (trainer.snapshot().weights["model.norm.weight"] - before["model.norm.weight"]).abs()
    assert moved.median() == pytest.approx(1e-6, rel=0.1)
    assert dict(trainer.weights())["model.norm.weight"].dtype == torch.bfloat16


@pytest.mark.gpu
def test_a_tensor_of_many_pieces_crosses_both_ways_behind_a_busy_gpu(monkeypatch):
    monkeypatch.setattr(host_copies, "_PIECE_VALUES", 100_000)
    values = torch.randn(1000, 1234)
    there = host_copies.copy_across(torch.empty_like(values, dtype=torch.bfloat16, device="cuda"), values)
    torch.cuda._sleep(10**9)  # So that a piece which is read before it has arrived is wrong.
    assert torch.equal(host_copies.host_copy(there, torch.float32), values.bfloat16().float())


def test_a_non_finite_gradient_never_reaches_the_weights(tiny):
    trainer = FsdpTrainer(tiny(), plan_for(tiny()))
    before = trainer.snapshot().weights
    trainer.model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    trainer.accumulate(made_up_groups())
    with pytest.raises(UnsoundStep, match="gradient is not finite"):
        trainer.apply(1e-3)
    torch.testing.assert_close(trainer.snapshot().weights, before, atol=0, rtol=0)


@pytest.mark.parametrize("rewards", [[(1, 0, 0, 0)], [(1, 1, 1, 1)], [(None,) * 4]])
def test_every_step_compares_logprobs_before_it_updates(tiny, rewards):
    plan = plan_for(tiny())
    trainer, groups = FsdpTrainer(tiny(), plan), made_up_groups(rewards)
    with pytest.raises(UnsoundStep, match="differ from the generator's"):
        train_step(trainer, [groups], 1, plan)
    assert trainer.optimizer.updates == 0
    trainer.discard()
    assert train_step(trainer, [as_sampled(groups, trainer)], 1, plan)["logprob_error"] == pytest.approx(1, abs=1e-5)


def test_one_update_takes_one_pass_and_later_updates_are_clipped_against_the_old_policy(tiny):
    def step(*overrides):
        plan = plan_for(tiny(), "optimizer.lr=1e-2", *overrides)
        trainer, passes = FsdpTrainer(tiny(), plan), []
        groups = as_sampled(made_up_groups(), trainer)
        trainer.model.model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        return train_step(trainer, worker_shares(groups, plan.recipe)[0], 1, plan)["grad_norm"], passes

    assert step()[1] == [True]
    tight, passes = step("algorithm.updates=2", "algorithm.clip=0.001")
    assert passes == [False, True, True]
    assert tight != pytest.approx(step("algorithm.updates=2", "algorithm.clip=0.9")[0], rel=0.01)


def test_running_out_of_memory_halves_the_microbatch_and_keeps_the_gradient(tiny):
    def step(room):
        def layer(module, inputs):
            calls.append(1)
            # Never in the first pass of a try, so that there is a partial gradient to forget.
            if trainer.microbatch_tokens > room and len(calls) % 2 == 0:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        plan, calls = plan_for(tiny(), "trainer.microbatch_tokens=100"), []
        trainer = FsdpTrainer(tiny(), plan)
        groups = as_sampled(made_up_groups([(1, 0, 0, 1)] * 6), trainer)
        (begun := Accumulation(trainer)).add(groups[:1])  # That instalment's gradient is lost too.
        trainer.model.model.norm.register_forward_pre_hook(layer)
        return train_step(trainer, [groups[1:]], 1, plan, begun)

    squeezed = step(room=50)
    assert squeezed["microbatch_tokens"] == 50
    assert squeezed["grad_norm"] == pytest.approx(step(room=100)["grad_norm"], rel=1e-5)
    with pytest.raises(PermanentError, match="even for one sequence"):
        step(room=10)
