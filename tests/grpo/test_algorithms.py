import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from grpo.algorithm.advantages import advantages, deviation
from grpo.algorithm.batch import replica_shares, training_batch, wants_another_round
from grpo.algorithm.metrics import rollout_metrics, stall_warning
from grpo.algorithm.rollouts import GroupId
from grpo.algorithm.settings import PRESETS, Algorithm, Method
from grpo.algorithm.summaries import summary_of
from grpo.algorithm.truncation import kept_tokens
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput
from tests.support.parts import made_up_groups

REWARDS = st.floats(-1e12, 1e12)
METHODS = st.builds(
    Method, baseline=st.sampled_from(["mean", "leave_one_out"]), scale=st.sampled_from(["group", "batch", "none"])
)


@given(REWARDS, st.integers(2, 64), METHODS)
def test_equal_rewards_give_exactly_zero(reward, count, method):
    assert advantages([reward] * count, method, 0.0) == [0.0] * count


@given(st.lists(REWARDS, min_size=2, max_size=16), METHODS)
def test_advantages_are_bounded(rewards, method):
    bound = 1.001 * (max(rewards) - min(rewards)) if method.scale == "none" else 2 * math.sqrt(2 * len(rewards))
    assert max(map(abs, advantages(rewards, method, deviation(rewards)))) <= 2 * bound


def test_a_missing_reward_is_not_zero():
    assert advantages([1, None, 0], Method(scale="none")) == [0.5, None, -0.5]
    assert advantages([1, None, 0], Method("leave_one_out", "none")) == [1, None, -1]


def test_a_preset_fills_in_what_is_unset():
    assert set(PRESETS) == set(Algorithm.model_fields["name"].annotation.__args__)
    assert Algorithm(name="dapo", clip=0.1, rounds=2).method == Method(
        clip=0.1, clip_high=0.28, aggregation="token", rounds=2
    )
    assert Algorithm(clip=0.1).method.clip_high == 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm={name: cispo, clip: 0.1}", "no lower bound"),
        ("algorithm.spread_of=number", "needs `rounds`"),
        ("algorithm={name: dapo, spread_of: other}", "none of the rewards"),
        ("algorithm.kl_corrected=true", "needs `kl`"),
        ("evaluate.samples=4", "need a `temperature`"),
        ("data.holdout=0.1", "when there is no `eval`"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(override, message):
    with pytest.raises(BadInput, match=message):
        load_recipe("quickstart", [override])


def test_dynamic_sampling_takes_the_first_groups_with_spread_and_fills_up_when_the_rounds_run_out():
    flat, mixed = (1, 1, None, 1), (1, 0, 0, 0)
    groups = made_up_groups([flat, mixed, flat, flat, mixed, flat, mixed, mixed, mixed])
    groups = [summary_of(replace(group, id=GroupId(1, *divmod(at, 3)))) for at, group in enumerate(groups)]
    recipe, short = (load_recipe("quickstart", ["rollout.prompts=3", f"algorithm.rounds={n}"]) for n in (8, 2))
    assert [wants_another_round(groups[:count], recipe) for count in (3, 6, 9)] == [True, True, False]
    assert not wants_another_round(groups[:6], short)
    twice = load_recipe("quickstart", ["rollout.prompts=3", "algorithm.updates=2"])
    (shares,) = replica_shares(training_batch(groups, recipe), twice)
    assert [[group.id[1:] for group in share] for share in shares] == [[(0, 1), (2, 0)], [(1, 1)]]
    assert [group.id[1:] for group in training_batch(groups[:6], short)] == [(0, 0), (0, 1), (1, 1)]


@given(st.integers(0, 99), st.floats(0.05, 1), st.sampled_from([None, 2, 300, 10**6]), st.sampled_from([0.3, 5]))
def test_top_p_and_top_k_keep_what_transformers_keeps(seed, top_p, top_k, sharpness):
    logits = torch.randn(4, 5000, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) * sharpness
    expected = TopKLogitsWarper(top_k or 5000)(None, logits)
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected
    assert torch.equal(kept_tokens(logits, top_p, top_k), expected.isfinite())


def test_metrics_of_a_step():
    groups = made_up_groups([(1, 0, None, 0.5), (1, 1, 1, 1)])
    groups[0].completions[3].logprobs[:] = -3.1
    groups[1] = replace(groups[1], completions=tuple(replace(c, truncated=True) for c in groups[1].completions))
    expected = {"reward/mean": 5.5 / 7, "reward/std": 0.25, "entropy": 1, "length/mean": 7.75, "length/max": 20}
    expected |= {"tokens": 62, "truncated": 0.5, "unscored": 1 / 8, "no_spread": 0.5, "rounds": 1}
    assert rollout_metrics([*map(summary_of, groups)]) == pytest.approx(expected)


def test_a_stall_is_reported_after_a_few_steps_with_its_likely_reasons():
    flat = {"no_spread": 1.0, "reward/mean": 0.0, "truncated": 0.9, "entropy": 2.0}
    lines = [{"step": 0}, flat, flat, flat | {"no_spread": 0.9}, *[flat] * 60]
    warnings = {count: text for count in range(len(lines)) if (text := stall_warning(lines[:count]))}
    assert list(warnings) == [7, 57]
    assert all(reason in warnings[7] for reason in ("every completion gets 0", "90% of the completions are cut off"))
