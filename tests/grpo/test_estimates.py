from itertools import combinations
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.algorithm.estimates import majority_vote, mean_and_stderr, pass_at
from grpo.rewards.answers import answer_in
from grpo.rewards.settings import Reward, pass_marks


@given(st.lists(st.booleans(), min_size=1, max_size=11), st.data())
def test_pass_at_k_equals_enumerating_every_choice_of_k_samples(passed, data):
    k = data.draw(st.integers(1, len(passed)))
    assert pass_at(k, passed) == pytest.approx(fmean(map(any, combinations(passed, k))), abs=1e-12)


def test_pass_at_k_does_not_overflow():
    assert pass_at(5000, [True] + [False] * 9999) == pytest.approx(0.5)


@given(st.lists(st.lists(st.floats(-5, 5), min_size=3, max_size=3), min_size=2, max_size=9))
def test_the_standard_error_is_over_prompts_and_not_over_samples(prompts):
    means = [*map(fmean, prompts)]
    found = mean_and_stderr([*map(sum, prompts), 0], [3] * len(prompts) + [0])
    assert found == pytest.approx((fmean(means), stdev(means) / len(means) ** 0.5), abs=1e-9)


def test_one_prompt_has_no_standard_error_and_no_scores_no_mean():
    assert (mean_and_stderr([2], [4]), mean_and_stderr([0], [0])) == ((0.5, None), (None, None))


@pytest.mark.parametrize(
    ("answers", "expected"),
    [("rrw", 1), ("rww", 0), ("rrwwx", 0.5), ("r   ", 1), ("   ", 0), ("rrxyz", 1)],
)
def test_the_majority_splits_a_tie_and_ignores_replies_without_an_answer(answers, expected):
    assert majority_vote([one.strip() for one in answers], [one == "r" for one in answers]) == expected


@pytest.mark.parametrize(
    ("reward", "same", "other"),
    [
        (
            "math",
            ["So \\boxed{\\dfrac{1}{2}}.", "The answer is 0.50", "\\boxed{1/2}", "\\boxed{\\dfrac12}"],
            "\\boxed{-\\frac{1}{2}}",
        ),
        ("math", ["\\boxed{2\\sqrt{3}}", "Answer: $2 \\sqrt{3}$"], "\\boxed{3\\sqrt{2}}"),
        ("number", ["It is 1,200.", "3 and then 1200.0"], "120"),
        ("choice", ["(b)", "The answer is B."], "C"),
        ("exact", [" Paris\n", "<answer>Paris</answer>"], "paris"),
    ],
)
def test_one_answer_written_in_several_ways_is_one_vote(reward, same, other):
    (answer,) = {answer_in(reply, reward, {}) for reply in same}
    assert answer and answer_in(other, reward, {}) not in (answer, "", None)
    assert (answer_in("", reward, {}), answer_in(same[0], "regex", {})) == ("", None)


def test_which_reward_says_that_a_completion_is_right():
    own, other, math = Reward(name="a.py:own"), Reward(name="a.py:other"), Reward(name="math", weight=5)
    assert [pass_marks(rewards) for rewards in ([own], [own, math], [own, other])] == [{"own": 1}, {"math": 1}, {}]
    assert pass_marks([math, Reward(name="a.py:own", pass_mark=0.5)]) == {"own": 0.5}
