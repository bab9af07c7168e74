from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.algorithm.order import ProblemOrder, Resting, RestingOrder, SetShare, draws_before
from grpo.algorithm.rollouts import GroupId
from grpo.config.recipe_files import differences, load_recipe
from grpo.data.problems import SetId
from grpo.errors import BadInput

WEIGHTS = st.lists(st.sampled_from([0.1, 0.3, 1.0, 2.0, 3.0, 7.5, 100.0]), min_size=1, max_size=5)


def step_of(order, step, prompts, round=0):
    return [order.problem_index(GroupId(step, round, slot)) for slot in range(prompts)]


@given(WEIGHTS, st.integers(0, 10**9), st.integers(1, 40))
def test_the_shares_hold_in_every_stretch_of_draws(weights, start, length):
    counts = [draws_before(weights, total) for total in range(start, start + length + 1)]
    for before, after in pairwise(counts):
        assert sorted(new - old for old, new in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [1]
    for weight, first, last in zip(weights, counts[0], counts[-1], strict=True):
        share = weight / sum(weights)
        assert abs(last - first - share * length) <= 1 + share * len(weights)


@given(st.integers(0, 99), st.integers(1, 9), st.lists(st.integers(2, 9), min_size=2, max_size=4))
def test_each_set_goes_through_its_own_epochs_whatever_step_is_asked_first(seed, prompts, sizes):
    sets = [SetShare(size, 1.0 + at, f"set{at}") for at, size in enumerate(sizes)]
    order, seen = ProblemOrder(seed, prompts, sets, skipped=[0]), Counter()
    for step in range(1, 30):
        seen.update(drawn := step_of(order, step, prompts))
        assert drawn == step_of(ProblemOrder(seed, prompts, sets, skipped=[0]), step, prompts)
        for at in range(len(sizes)):
            own = [seen[index] for index in range(max(sum(sizes[:at]), 1), sum(sizes[: at + 1]))]
            assert max(own) - min(own) <= 1
    assert 0 not in seen


def test_three_to_one_is_exact_in_each_step_of_eight_and_no_slot_belongs_to_a_set():
    order = ProblemOrder(0, 8, [SetShare(1000, 3.0, "a"), SetShare(5, 1.0, "b")])
    steps = [[index >= 1000 for index in step_of(order, step, 8)] for step in range(1, 60)]
    assert {sum(step) for step in steps} == {2} and all(map(any, zip(*steps, strict=True)))


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_solved_problem_sits_out_that_many_turns_and_a_new_process_finds_the_same(epochs):
    solved, sets = {}, [SetShare(12)]
    new = lambda: RestingOrder(5, 2, sets, [], Resting(epochs, 1, lambda step: solved.get(step, ())))  # noqa: E731
    order, drawn = new(), {}
    for step in range(1, 241):
        drawn[step] = step_of(order, step, 2)
        solved[step] = [index for index in drawn[step] if index < 4]
    counts = Counter(index for own in drawn.values() for index in own)
    assert counts[0] * (1 + epochs) == pytest.approx(counts[11], rel=0.15)
    assert all(step_of(new(), step, 2) == drawn[step] == step_of(order, step, 2) for step in (200, 7, 100))
    assert sum(map(order.passed_over, drawn)) >= 4 * epochs * (counts[0] - 3)
    solved.update(dict.fromkeys(range(1, 241), range(12)))
    order.results_changed(1)
    assert step_of(order, 240, 2) == step_of(new(), 240, 2)


@pytest.fixture
def mixed(tmp_path):
    def load(*overrides):
        (tmp_path / "mix.yaml").write_text("""
            model: {name: owner/model}
            rewards: [exact]
            environment: game.py:Game
            data:
              system_prompt: Be brief.
              train:
                - {name: sums, source: sums.jsonl, weight: 3, rewards: [math], environment: false, template: "{{ q }}"}
                - {name: game, source: owner/games, system_prompt: false, tools: [tools.py:look]}
              eval:
                - {name: sums, source: held.jsonl}
                - {name: other, source: other.jsonl, rewards: [{name: judge.py:ask, args: {key: sk-0123456789}}]}
        """)
        return load_recipe("mix.yaml", overrides, workdir=tmp_path)

    return load


def test_a_sets_own_settings_replace_the_recipes_and_an_evaluation_starts_from_its_namesake(mixed, tmp_path):
    sums, game, held, other = mixed().sets
    assert [[reward.label for reward in one.rewards] for one in (sums, game, held, other)] == [
        *(["math"], ["exact", "environment"], ["math"], ["ask", "environment"])
    ]
    assert (held.id, held.reading["template"], held.environment) == (SetId("eval", "sums"), "{{ q }}", None)
    assert [one.reading["system_prompt"] for one in (sums, game)] == ["Be brief.", None]
    assert (sums.source, game.source) == (str(tmp_path / "sums.jsonl"), "hf://datasets/owner/games")
    assert game.tools == [f"{tmp_path}/tools.py:look"]


def test_a_sets_key_is_a_secret_and_a_change_is_named_by_its_set(mixed):
    recipe = mixed()
    assert "sk-0123456789" in recipe.secrets and "sk-0123456789" not in recipe.redacted().model_dump_json()
    one, other = (mixed(f"data.train=[{{name: a, source: a.jsonl, weight: {weight}}}]") for weight in (1, 2))
    assert differences(one, other) == {"data.train.a.weight": (1, 2)}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[{name: a, source: x}, {name: a, source: y}]", "two sets are called `a`"),
        ("data.train=[{name: a, source: x}, {name: b, source: y, wieght: 2}]", "mean `weight`\\? That is in set 2"),
        ("data.train=[{name: a, source: x, weight: 0}]", "`data.train.weight` should be greater than 0"),
        ("data.train=[{name: a/b, source: x}]", "`data.train.name`"),
        ("data.train=[{source: x}]", "`data.train.name` is required"),
        ("data.train=[{name: a, source: x, rewards: [], environment: false}]", "set `a`, `rewards` is required"),
        ("data.eval=[{name: a, source: x, weight: 2}]", "`data.eval.weight` is not a setting"),
        ("data.eval=[{name: reward, source: x}]", "cannot be called `reward`"),
        ("data.train_split=train", "`train_split` is for a single source"),
        ("evaluate={pass_at: [1]}", "set `other`, `evaluate.pass_at` must know .* `pass_mark`"),
        ("evaluate={samples: 4, temperature: 1, pass_at: [8]}", "`pass_at` has a number above `samples`"),
        ("publish.metric=eval/sum/reward", "none of this run's evaluation metrics, which are: .*eval/sums/reward"),
        ("algorithm.name=distill", "needs a `teacher`"),
        ("algorithm={name: sft, kl: 0.1}", "`kl` has no use"),
        ("algorithm={loss: 'mine.py:loss', clip: 0.1}", "`clip` shapes the built-in policy term"),
        ("algorithm.teacher_weight=2", "needs a `teacher`"),
        ("data.train=null", "`data.train` is required"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_in_one_line(mixed, override, message):
    with pytest.raises(BadInput, match=message) as refusal:
        mixed(override)
    assert "\n" not in str(refusal.value) and "<" not in str(refusal.value)
