"""How a plan shares a GPU out between the trainer and the generator."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput
from grpo.planning.architecture import Architecture, TokenMixing
from grpo.planning.deadline import seconds_needed
from grpo.planning.memory import GB, Fit
from grpo.planning.plan import Gpu, Hardware, make_plan
from tests.grpo.test_method import QWEN, plan_on

QWEN3_8B = Architecture(
    "Qwen3", 8_190_000_000, 40960, 36, 4096, 12288, 151936, 32, 8, 128, False, TokenMixing(), 193_000_000
)


def cards(count, gigabytes=80, host_bytes=None):
    gpu = Gpu("card", gigabytes * GB, gigabytes * GB)
    return Hardware(16, gpu, True, True, tuple(map(str, range(count))), host_bytes=host_bytes)


@pytest.mark.parametrize(
    ("gigabytes", "fit"),
    [
        (80, Fit(16384, False, False)),
        (48, Fit(4096, False, False)),
        (36, Fit(8192, True, False)),
        (24, Fit(4096, False, True)),
        (14, Fit(4096, True, True)),
    ],
)
def test_unset_settings_take_the_cheapest_way_to_fit(gigabytes, fit):
    assert plan_on(gigabytes).fit == fit


@given(st.integers(15, 200), st.sampled_from([None, True, False]), st.sampled_from([None, 3000, 10**6]))
def test_what_is_set_is_obeyed_and_the_generator_gets_only_what_is_left(gigabytes, recompute, tokens):
    settings = f"trainer={{activation_checkpointing: {recompute}, microbatch_tokens: {tokens}}}"
    plan = plan_on(gigabytes, settings.replace("None", "null"))
    memory = plan.workload.memory(plan.fit)
    assert recompute in (None, plan.fit.activation_checkpointing)
    assert plan.fit.microbatch_tokens == tokens if tokens else memory.peak < gigabytes * GB
    assert 2 * QWEN.parameters < plan.engine_memory_share * gigabytes * GB < gigabytes * GB - memory.resident - 4 * GB


def test_a_microbatch_that_is_set_too_large_does_not_bring_offload():
    assert plan_on(48, "trainer.microbatch_tokens=1000000").fit == Fit(10**6, False, False)


def test_megatrons_own_recomputation_is_not_overruled():
    megatron = "trainer.backend=megatron"
    assert plan_on(36, megatron).fit.activation_checkpointing
    assert not plan_on(
        36, megatron, "trainer.megatron.overrides.recompute_granularity=selective"
    ).fit.activation_checkpointing
    uniform = "trainer.megatron.overrides={recompute_granularity: full, recompute_method: uniform}"
    assert plan_on(48, megatron, uniform).fit == Fit(16384, False, False)


def test_a_fit_that_was_chosen_for_a_smaller_card_leaves_the_engine_more():
    plan = make_plan(
        load_recipe(
            "gsm8k", ["cluster.kind=ray", "rollout.max_new_tokens=8000", "trainer.activation_checkpointing=true"]
        ),
        cards(1),
        QWEN,
        300,
    )
    small, own = plan.on(cards(1, 24)), plan.on(cards(1, 48))
    assert plan.on(cards(1, 48), small.fit).fit == small.fit != own.fit
    assert plan.on(cards(1, 48), small.fit).engine_memory_share > own.engine_memory_share


@pytest.mark.parametrize(
    ("count", "gigabytes", "needed", "uses"),
    [
        (1, 24, 18.5, "The offloaded optimizer"),
        (1, 80, 18.5, "A checkpoint's copy"),
        (2, 16, 37.1, "The offloaded optimizer and a checkpoint's copy"),
    ],
)
def test_a_host_that_cannot_hold_the_optimizers_state_is_refused(count, gigabytes, needed, uses):
    recipe = load_recipe(
        "gsm8k", ["generator.backend=torch", f"trainer={{workers: {count}, optimizer_offload: {gigabytes < 80}}}"]
    )
    with pytest.raises(BadInput, match=f"^{uses} would take {needed} GB"):
        make_plan(recipe, cards(count, gigabytes, int((needed - 1) * GB)), QWEN, 300)
    assert make_plan(recipe, cards(count, gigabytes, int((needed + 1) * GB)), QWEN, 300)


def test_a_card_of_one_role_needs_no_room_for_the_other():
    settings = ["cluster.kind=ray", "generator.colocated=false", "trainer.optimizer_offload=false"]
    plan = make_plan(load_recipe("gsm8k", settings), cards(1), QWEN, 300)
    fit = plan.on(replace(cards(1), has_vllm=False), role="trainer").fit
    assert plan.on(cards(1, 24, host_bytes=GB), fit, "generator").engine_memory_share > 0.5
    with pytest.raises(BadInput, match="Training needs"):
        plan.on(cards(1, 24), fit, "trainer")


def test_one_sequence_a_pass_is_tried_before_offload():
    settings = ("rollout.max_new_tokens=4096", "trainer.activation_checkpointing=false")
    assert plan_on(50, *settings).fit == Fit(4096, False, False)


def test_vllms_cache_follows_tensor_parallelism_and_the_rows_that_an_engine_gets():
    def cache_of_100_tokens(workers, ranks, *overrides, model=QWEN3_8B, held_out=0):
        settings = ["model.lora.rank=8", f"trainer.workers={workers}", f"generator.tensor_parallel={ranks}", *overrides]
        adapted = replace(model, frozen_parameters=model.parameters, adapter_parameters=10**7)
        plans = (make_plan(load_recipe("gsm8k", settings), cards(workers), adapted, n, held_out) for n in (10, 110))
        shorter, longer = (plan.engine_memory_share * 80 * GB for plan in plans)
        return pytest.approx(longer - shorter)

    # 256 rows, with keys and values of 8 heads of 128 in 36 layers.
    whole = 256 * 100 * 2 * 8 * 128 * 36 * 2
    assert cache_of_100_tokens(1, 1) == whole
    assert cache_of_100_tokens(2, 2) == whole / 2
    assert cache_of_100_tokens(4, 2) == whole / 4
    assert cache_of_100_tokens(4, 2, held_out=1319) == whole / 2
    assert cache_of_100_tokens(2, 2, "rollout.prompts=500") == whole / 2
    assert cache_of_100_tokens(4, 4, model=replace(QWEN3_8B, key_heads=2)) == whole / 4 / 2


def test_a_colocated_teacher_takes_room_and_each_kind_of_run_reserves_only_its_roles():
    def planned(*overrides, teacher=QWEN3_8B, gigabytes=80):
        recipe = load_recipe("gsm8k", overrides)
        return make_plan(recipe, cards(4, gigabytes), QWEN, 512, 100, teacher=teacher if recipe.teacher else None)

    alone, beside, apart = (
        planned(),
        planned("teacher.name=t/t"),
        planned("teacher={name: t/t, colocated: false, workers: 2}"),
    )
    assert beside.workload.memory(beside.fit).peak < 0.92 * 80 * GB - 2 * QWEN3_8B.parameters
    assert beside.fit != alone.fit == apart.fit and [plan.request.slots for plan in (alone, beside, apart)] == [1, 1, 3]
    with pytest.raises(BadInput, match=r"The teacher needs \S+ GB a GPU"):
        planned("teacher.name=t/t", gigabytes=16)
    with pytest.raises(BadInput, match="its context of 600 tokens"):
        planned("teacher.name=t/t", teacher=replace(QWEN3_8B, context=600))
    # Neither is held to the memory that the missing role would need.
    assert planned("steps=0", gigabytes=12).roles == {"generator"}
    assert planned("algorithm={name: sft, aggregation: null}", "rewards=[]", "evaluate={every: 5}").roles == {"trainer"}


def test_until_a_save_is_timed_it_is_estimated_from_the_parameters_that_are_trained():
    whole, spare = plan_on(80), plan_on(80).recipe.cluster.slurm.spare_seconds
    adapter = replace(QWEN, frozen_parameters=QWEN.parameters, adapter_parameters=QWEN.parameters // 100)
    plans = (
        whole,
        *(replace(plan, architecture=adapter) for plan in (whole, plan_on(80, "checkpoint.consolidated=true"))),
    )
    large, small, merged = (seconds_needed(plan, [{}], 1, False, None, False) - spare for plan in plans)
    assert large == pytest.approx(1.5 * QWEN.parameters * 12 / 200e6) and small == pytest.approx(large / 100)
    assert merged - small == pytest.approx(1.5 * QWEN.parameters * 2 / 200e6)
