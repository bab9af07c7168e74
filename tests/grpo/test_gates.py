import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.config.gates import Gate, NightlyGate, reason_to_stop
from grpo.config.suite import SuiteFile
from grpo.errors import BadInput
from tests.support.needs import REPOSITORY

LINES = [{"step": 0, "eval/reward": 0.1}, *({"step": n, "loss": v} for n, v in enumerate([4, 1, None, 9, 2], 1))]


@pytest.mark.parametrize(
    ("of", "steps", "value"),
    [
        *[("first", None, 4), ("last", None, 2), ("mean", None, 4), ("median", None, 3), ("min", None, 1)],
        *[("max", None, 9), ("max", [1, 2], 4), ("mean", [-2, -1], 5.5), ("last", [2, -2], 9), ("last", [3, 3], None)],
    ],
)
def test_a_gate_sums_up_its_window(of, steps, value):
    assert Gate(metric="loss", of=of, steps=steps, max=0).value(LINES) == value


def test_a_gate_fails_past_its_limit_and_on_what_is_absent_unfinished_or_not_finite():
    assert Gate(metric="loss", min=2, max=2).breach(LINES) is None
    assert Gate(metric="loss", max=1.5).breach(LINES) == "last of loss is 2, above the limit of 1.5."
    assert Gate(metric="los", max=9).breach(LINES) == "last of los is absent. Did you mean `loss`?"
    assert "needs 8 steps" in Gate(metric="loss", steps=[4, 8], max=9).breach(LINES)
    assert "not finite" in Gate(metric="loss", of="min", max=9).breach([*LINES, {"step": 6, "loss": float("nan")}])


def test_a_run_is_stopped_only_once_the_window_is_full_but_at_once_for_an_unknown_metric():
    gate = Gate(metric="loss", of="max", steps=[-4, -1], max=3)
    assert [bool(reason_to_stop([gate], LINES[:end])) for end in range(1, 7)] == [False] * 4 + [True] * 2
    assert reason_to_stop([Gate(metric="eval/reward", steps=[-2, -1], min=1)], LINES) is None
    assert reason_to_stop([Gate(metric="eval/reward", min=1), Gate(metric="time/checkpoint", max=1)], LINES) is None
    assert "absent" in reason_to_stop([Gate(metric="los", steps=[-9, -1], min=1)], LINES[:2])


def first_alarm(gate, nights):
    return next((at for at, value in enumerate(nights) if gate.drift(value, nights[:at])), None)


@given(st.integers(0, 2**32))
def test_noise_raises_no_alarm_and_slow_drift_does(seed):
    rng, slower = random.Random(seed), NightlyGate(metric="time/step", max_rise=0.15)
    noisy = [10 * rng.uniform(0.95, 1.05) for _ in range(60)]
    assert first_alarm(slower, [*noisy[:20], 8, 8, 8, *noisy[20:]]) is None
    assert first_alarm(slower, [10 * 1.0005**at for at in range(400)]) < 300
    assert 8 < first_alarm(slower, [value * 1.005**at for at, value in enumerate(noisy)]) < 50
    worse = NightlyGate(metric="reward/mean", max_fall=0.15)
    assert first_alarm(worse, [-value for value in noisy] + [-13]) == 60


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("gates: [{metric: loss}]", "needs a limit"),
        ("gates: [{metric: loss, min: 2, max: 1}]", "`min` is above `max`"),
        ("gates: [{metric: loss, max: 1, steps: [-1, 3]}]", "ends before it begins"),
        ("gates: [{metric: loss, max: '1 + 1'}]", "`cases.gates.max` should be a valid number"),
        ("gate: []", "Did you mean `cases.gates`? That is in case 2."),
        ("gates: [{metric: loss, max_rise: 15}]", "less than or equal to 2"),
        ("overrides: [output=mine]", "cannot set `output`"),
        ("minutes: 0", "greater than 0"),
    ],
)
def test_a_mistake_in_a_suite_is_named(tmp_path, case, message):
    (tmp_path / "suite.yaml").write_text(f"cases: [{{name: a, recipe: r}}, {{name: b, recipe: r, {case}}}]")
    with pytest.raises(BadInput, match=re.escape(message)):
        SuiteFile("suite.yaml", tmp_path)


@pytest.mark.parametrize("names", [("a", "A"), ("a", "../b")])
def test_each_case_needs_a_folder_name_of_its_own(tmp_path, names):
    (tmp_path / "suite.yaml").write_text("cases: [{{name: {}, recipe: r}}, {{name: {}, recipe: r}}]".format(*names))
    with pytest.raises(BadInput, match=r"two cases are called a|takes up to 64 letters"):
        SuiteFile("suite.yaml", tmp_path)


def test_a_case_keeps_from_a_real_recipe_neither_its_destination_nor_its_audience(tmp_path):
    (tmp_path / "real.yaml").write_text("{extends: quickstart, publish: {to: 'hf://a/b'}, notify: a/b}")
    (tmp_path / "base.yaml").write_text("{notify: c/d, cases: [{name: v1.5, recipe: real.yaml, gates: null}]}")
    (tmp_path / "suite.yaml").write_text("extends: base.yaml")
    file = SuiteFile(str(tmp_path / "suite.yaml"), tmp_path.parent)
    recipe = file.recipe_of(file.suite.cases[0], tmp_path / "run")
    assert (recipe.publish.to, recipe.notify, file.suite.notify) == (None, None, "c/d")
    assert file.suite.output == str(tmp_path / "nightly" / "suite")


@pytest.mark.parametrize("name", ["cpu", "gpu", str(REPOSITORY / "tests" / "cpu_suite.yaml")])
def test_every_case_of_a_shipped_suite_has_a_recipe_that_loads(tmp_path, name):
    file = SuiteFile(name, tmp_path)
    recipes = [file.recipe_of(case, tmp_path / "run") for case in file.suite.cases]
    backends = {(recipe.trainer.backend, recipe.generator.backend) for recipe in recipes}
    assert len(recipes) >= 3
    assert name == "cpu" or ("megatron", "megatron") in backends
