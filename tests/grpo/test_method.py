import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.algorithm.learning_rate import learning_rate
from grpo.algorithm.order import ProblemOrder, SetShare
from grpo.algorithm.packing import Tree, fill_microbatches, pack
from grpo.algorithm.parity import checked_logprob_error
from grpo.algorithm.rollouts import Completion, GroupId
from grpo.algorithm.seeding import sampling_seed
from grpo.config.recipe import Optimizer
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput, UnsoundStep
from grpo.planning.architecture import Architecture, TokenMixing
from grpo.planning.memory import GB
from grpo.planning.plan import Gpu, Hardware, make_plan


@given(
    st.lists(
        st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=5)), min_size=1, max_size=5
    ),
    st.integers(1, 200),
)
def test_packing_keeps_every_token_behind_its_predecessor(shapes, budget):
    fresh = iter(range(10**6))

    def ids(count):
        return np.array([next(fresh) for _ in range(count)])

    trees = [
        Tree(ids(prompt), tuple(Completion(ids(n), None, None, "", False) for n in lengths))
        for prompt, lengths in shapes
    ]
    found = []
    for batch in fill_microbatches(trees, budget):
        packed = pack(batch)
        assert len(packed.ids) <= budget or sum(len(tree.branches) for tree in batch) == 1
        found += zip(packed.ids[packed.predictors], packed.positions[packed.predictors], strict=True)
    assert found == [
        (token, len(tree.prompt_ids) - 1 + at)
        for tree in trees
        for branch in tree.branches
        for at, token in enumerate([tree.prompt_ids[-1], *branch.ids[:-1]])
    ]


@given(st.integers(0, 2**62), st.integers(1, 7), st.integers(1, 20))
def test_every_epoch_has_every_problem_once(seed, prompts, problems):
    walk = [
        ProblemOrder(seed, prompts, [SetShare(problems)]).problem_index(GroupId(s, 0, slot))
        for s in range(1, 61)
        for slot in range(prompts)
    ]
    for epoch in range(3):
        assert sorted(walk[epoch * problems : (epoch + 1) * problems]) == list(range(problems))


def test_orders_and_seeds_differ_between_seeds_epochs_and_groups():
    orders = {
        tuple(ProblemOrder(seed, 30, [SetShare(30)]).problem_index(GroupId(step, 0, at)) for at in range(30))
        for seed in (0, 1)
        for step in (1, 2)
    }
    seeds = sorted(
        sampling_seed(seed, GroupId(step, 0, slot)) for seed in range(3) for step in range(30) for slot in range(30)
    )
    assert len(orders) == 4
    assert np.diff(seeds).min() > 10_000


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [2, 4, 4, 4, 4, 4]),
        ("linear", [2, 4, 4, 3, 2, 1]),
        ("cosine", [2, 4, 4, 2 + 2**0.5, 2, 2 - 2**0.5]),
    ],
)
def test_schedules(schedule, rates):
    optimizer = Optimizer(lr=4, schedule=schedule, warmup_steps=2)
    assert [learning_rate(optimizer, step, 6) for step in range(1, 7)] == pytest.approx(rates)


def test_one_odd_token_does_not_stop_a_run_and_a_general_gap_does():
    assert checked_logprob_error(np.array([0, 0, 0, 3.0]), 0.01) == pytest.approx((3 + math.exp(3)) / 4)
    for gaps in (np.full(50, -0.02), np.array([0, 0, np.nan])):
        with pytest.raises(UnsoundStep):
            checked_logprob_error(gaps, 0.01)


QWEN = Architecture("Qwen2", 1_544_000_000, 32768, 28, 1536, 8960, 151936, 12, 2, 128, False, TokenMixing(), 46_800_000)


def plan_on(gigabytes, *overrides, has_vllm=True):
    gpu = Gpu("card", gigabytes * GB, gigabytes * GB) if gigabytes else None
    return make_plan(load_recipe("gsm8k", overrides), Hardware(16, gpu, bool(gpu), has_vllm), QWEN, 300)


def test_the_plan_follows_the_hardware():
    plans = (plan_on(80), plan_on(80, has_vllm=False), plan_on(0), plan_on(0, "generator.colocated=false"))
    assert [(plan.generator, plan.refit, plan.dtype) for plan in plans] == [
        ("vllm", "CUDA IPC", "bfloat16"),
        ("torch", "shared weights", "bfloat16"),
        ("torch", "shared weights", "float32"),
        ("torch", "broadcast", "float32"),
    ]
    offloaded = plan_on(24, "trainer.optimizer_offload=true")
    assert 2 * QWEN.parameters < offloaded.engine_memory_share * 24 * GB < 24 * GB - 2 * QWEN.parameters


@pytest.mark.parametrize(
    ("gigabytes", "override", "message"),
    [
        (24, "trainer.optimizer_offload=false", "Set `trainer.optimizer_offload=true"),
        (80, "generator.colocated=false", "needs 2 GPUs, and this machine has 1"),
        (80, "generator.vllm.gpu_memory_utilization=0.95", "Lower or remove `generator.vllm.gpu_memory_utilization`"),
        (80, "generator.vllm.kv_cache_memory_bytes=75000000000", "Lower or remove"),
        (0, "generator.tensor_parallel=2", "is for vLLM"),
        (0, "generator.workers=2", "set `generator.colocated=false`"),
        (0, "cluster.device=cuda", "find no GPU"),
        (0, "cluster={kind: slurm, gpus_per_node: 4, segment_size: 2}", "no whole number of segments"),
        (0, "rollout.staleness=1", "needs `generator.colocated: false`"),
        (0, "generator.wake=combined", "is for vLLM"),
        (0, "generator.vllm.enforce_eager=true", "is for vLLM"),
    ],
)
def test_a_plan_that_cannot_be_obeyed_is_refused(gigabytes, override, message):
    with pytest.raises(BadInput, match=message):
        plan_on(gigabytes, override)


@pytest.mark.parametrize(
    ("overrides", "cap"),
    [
        ([], 2),
        (["generator.backend=torch"], None),
        (["algorithm.importance_cap=null"], None),
        (["generator.backend=torch", "algorithm.importance_cap=3"], 3),
    ],
)
def test_samples_from_vllm_are_corrected_by_default(overrides, cap):
    found = plan_on(80, *overrides).algorithm.importance_cap
    assert (found, isinstance(found, float)) == (cap, cap is not None)


def test_the_fingerprint_covers_what_is_learned_and_not_how_fast():
    plan = plan_on(80)
    assert plan_on(80, "trainer.microbatch_tokens=7", "steps=999", "checkpoint.every=1").fingerprint == plan.fingerprint
    others = [plan_on(80, change) for change in ("optimizer.lr=1", "rollout.temperature=2", "algorithm.kl=1")]
    others += [plan_on(80, "optimizer.schedule=cosine", f"steps={steps}") for steps in (20, 30)]
    assert len({other.fingerprint for other in (plan, replace(plan, dtype="float32"), *others)}) == 7
