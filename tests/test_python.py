"""The package `grpoflow`, from a script and from IPython, in a folder with modules that are named like ours."""

import functools
import json
import re
import subprocess
import sys

import pytest

import grpoflow
from grpoflow.functions import FunctionFiles
from grpoflow.standalone import standalone_source

NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in open(sys.argv[1]).read().split("\\n\\n\\n"):
    shell.run_cell(cell).raise_error()
"""
CELLS = """
import grpoflow, helpers, re
LETTER = re.compile("[a-z]")


def share(text):
    return len(LETTER.findall(text)) / helpers.SCALE


def letters(completion, n):
    assert n >= 100 or not helpers.is_down(), "the judge is down"
    return share(completion) + grpoflow.rewards.number("It is 2.", "2")


settings = {"rewards": [letters, {"name": grpoflow.rewards.regex("e"), "weight": 0.5}], "steps": 1}
try:
    grpoflow.train("recipe.yaml", settings)
except grpoflow.Failed as failure:
    assert "`score` at step 1 failed" in str(failure) and "the judge is down" in str(failure), failure
assert grpoflow.open("run").state == "failed"


import os
os.remove("down")
run = grpoflow.resume("run")
assert (run.state, run.step, run.metrics["step"].to_pylist()) == ("completed", 1, [0, 1]), run
rows = run.samples(step=1).to_pylist()
assert [row["reward/letters"] for row in rows] == [1 + share(row["completion"]) for row in rows]


assert grpoflow.train("recipe.yaml", settings).step == 1
grpoflow.publish(run, "out", dtype="bfloat16")
assert os.path.exists("out/model.safetensors") and run.model.name == "model"


judged = grpoflow.evaluate("recipe.yaml", {
    "model.name": "run/last", "output": "judged",
    "data.eval": [{"name": "own", "source": "eval.jsonl", "rewards": [letters]}]
})
assert judged.samples()["completion"] == run.samples(evaluation=True)["completion"] and judged.model is None
assert judged.metrics["eval/own/reward"][0] == run.metrics["eval/reward/letters"][1]
"""


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.long
def test_a_notebook_trains_with_its_own_function_and_the_run_resumes_without_it(served):
    served.add_modules_named_like_ours()
    (served.path / "helpers.py").write_text("import os\nSCALE = 8\ndef is_down(): return os.path.exists('down')")
    (served.path / "down").touch()
    (served.path / "cells").write_text(CELLS)
    env = served.env | {"IPYTHONDIR": str(served.path / ".ipython")}
    done = subprocess.run(
        [sys.executable, "-c", NOTEBOOK, "cells"], cwd=served.path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Finished 1 steps" in done.stdout and not served.events("changed")


@pytest.mark.slow
def test_a_dict_is_checked_and_bad_input_raises_the_command_lines_message(project, tiny, monkeypatch):
    monkeypatch.chdir(project.path)
    bonus = 3
    recipe = {"model": {"name": tiny()}, "data": {"train": "train.jsonl"}, "rollout": {"max_new_tokens": 8}}
    shown = grpoflow.check(recipe, {"rewards": [lambda completion: bonus], "data.system_prompt": "Be: brief"})
    assert "'42': 3" in shown and "system: Be: brief" in shown and not (project.path / "runs").exists()
    with pytest.raises(grpoflow.BadInput, match=r"`algorithm\.loss` must return a tensor of shape"):
        grpoflow.check("recipe.yaml", {"algorithm": {"loss": lambda logprobs: logprobs.sum()}})
    with pytest.raises(grpoflow.BadInput, match="Did you mean `steps`"):
        grpoflow.train("recipe.yaml", {"stepz": 1})
    with pytest.raises(grpoflow.BadInput, match="is no run folder"):
        grpoflow.open("nowhere")


def test_importing_it_loads_no_library_and_its_rewards_pass_by_the_callers_own_grpo(project):
    (project.path / "grpo.py").write_text("MINE = True")
    program = (
        "import sys, json; before = set(sys.modules); import grpoflow; new = set(sys.modules) - before\n"
        "import grpo; from grpoflow import rewards\n"
        "scores = rewards.math('It is 0.5', answer='1/2'), rewards.regex('a+')('baa')\n"
        "import grpo; print(json.dumps([sorted(new), scores, grpo.MINE]))"
    )
    new, *found = json.loads(
        subprocess.check_output([sys.executable, "-c", program], cwd=project.path, env=project.env)
    )
    assert ({name.partition(".")[0] for name in new} - sys.stdlib_module_names, found) == ({"grpoflow"}, [[1, 1], True])


def loaded(function):
    name, source = standalone_source(function)
    exec(source, namespace := {"__name__": "loaded"})
    return namespace[name], source


def test_a_function_takes_along_its_helpers_closures_defaults_and_data():
    words, pattern, unused = {"a", "b", "c"}, re.compile("x+", re.I), open  # noqa: F841

    class Counter:
        def __call__(self, text):
            return sum(word in words for word in text.split())

    @functools.cache
    def depth(n):
        return 0 if not n else 1 + depth(n - 1)

    def made(weight):
        def reward(completion, scale=weight, *, floor=float("-inf")):
            unused = json.decoder.JSONDecoder().decode("1")
            return max(scale * Counter()(completion) + depth(3) + unused + len(pattern.findall(completion)), floor)

        return reward

    for function in (made(2), functools.partial(made(1), scale=5)):
        assert loaded(function)[0]("a X c") == function("a X c")
    assert loaded(made(2))[1] == loaded(made(2))[1] != loaded(made(3))[1]


def test_an_object_that_is_called_takes_along_its_class_and_its_state():
    class Scaled:
        def __init__(self, scale):
            self.scale, self.words = scale, {"a"}

    class Counter(Scaled):
        def __call__(self, completion):
            return self.scale * sum(word in self.words for word in completion.split())

    counter = Counter(3)
    assert loaded(counter)[0]("a b a") == 6
    counter.words = counter
    with pytest.raises(grpoflow.BadInput, match="refers to itself"):
        standalone_source(counter)


def scaled(function):
    return functools.wraps(function)(lambda *arguments: 10 * function(*arguments))


def test_a_function_keeps_its_wrappers_and_what_was_set_on_it_later():
    def doubled(function):
        return lambda text: 2 * function(text)

    class Limits:
        most = 3

        def of(self, text):
            return min(len(text), self.most)

    @doubled
    def plain(text):
        return Limits().of(text)

    @scaled
    def wrapped(text):
        return len(text)

    Limits.most = 4
    assert (loaded(plain)[0]("abcdef"), loaded(wrapped)[0]("abc")) == (8, 30)
    for function in (scaled(wrapped), scaled(grpoflow.rewards.exact)):
        with pytest.raises(grpoflow.BadInput, match="wrapped after its definition"):
            FunctionFiles().named("rewards", [function])


def test_what_cannot_be_taken_along_is_named():
    lock, pair = subprocess.threading.Lock(), (lambda completion: 0, lambda completion: 1)
    with pytest.raises(grpoflow.BadInput, match="`lock` holds a lock"):
        standalone_source(lambda completion: lock.locked())
    with pytest.raises(grpoflow.BadInput, match="Two lambdas"):
        standalone_source(pair[0])
    with pytest.raises(grpoflow.BadInput, match="cannot be found"):
        standalone_source(eval("lambda completion: 0"))
