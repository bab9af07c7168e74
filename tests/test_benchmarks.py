import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import workload
from benchmarks.floor import Rates, floor_seconds
from benchmarks.watch import watch
from gpu.preflight.model_survey import read_architecture
from grpo.config.recipe_files import differences, load_recipe
from grpo.data.splits import load_splits
from grpo.data.tokenizer import Tokenizer
from tests.support.parts import made_up_groups, plain_model


@pytest.fixture
def prepared(tmp_path):
    def prepare(name):
        shrunk = {"vocab_size": 3000, "hidden_size": 96, "intermediate_size": 8, "num_hidden_layers": 2}
        workload.prepare(replace(workload.WORK[name], shape=workload.QWEN_1_5B | shrunk), tmp_path)
        return tmp_path / "model"

    return prepare


def test_the_gpu_workload_has_the_stated_lengths(prepared):
    model = prepared("gpu")
    settings = load_recipe("recipe.yaml", workdir=model.parent).data
    problems, tokenizer = load_splits(settings).train, Tokenizer(model, settings)
    assert {len(tokenizer.encode(problem)) for problem in problems} == {256}
    assert tokenizer.stop_ids == {workload.STOP}


def test_the_gsm8k_workload_changes_only_the_recipes_inputs(prepared, tmp_path):
    workload.prepare_gsm8k(tmp_path, prepared("gpu"), evaluated=5)
    recipe = load_recipe("recipe.yaml", workdir=tmp_path)
    changed = {"model.name", "data.train", "data.eval", "rewards", "output"}
    assert (differences(load_recipe("gsm8k"), recipe).keys(), len(load_splits(recipe.data).eval)) == (changed, 5)


def test_the_varied_workload_stops_as_often_as_stated(prepared):
    logits = plain_model(prepared("gpu-varied"))(torch.arange(100, 2100)[None]).logits[0, 256:]
    assert 1 / logits.softmax(-1)[:, workload.STOP].mean().item() == pytest.approx(600, rel=0.2)


def test_the_floor_is_bound_by_operations_or_by_bytes(prepared):
    groups, model = made_up_groups(), read_architecture(prepared("gpu"))
    by_operations = floor_seconds(groups, model, Rates(1, float("inf")))
    assert by_operations["train"] == pytest.approx(3 * by_operations["generate"])
    # The longest completion has 20 tokens, and all but its first need a reading of the weights.
    by_bytes = floor_seconds(groups, model, Rates(float("inf"), 1))
    assert by_bytes["generate"] == pytest.approx(19 * 2 * model.parameters, rel=0.05)


def test_the_memory_of_a_commands_children_counts():
    child = "import time; held = b'x' * 300_000_000; time.sleep(1)"
    done = watch(["sh", "-c", '"$0" -c "$1"; true', sys.executable, child], on_gpu=False)
    assert 0.3 < done.peak_gigabytes() < 0.4


def test_a_command_that_has_done_enough_is_stopped(tmp_path):
    command = ["sh", "-c", "echo begun; touch done; exec sleep 600"]
    done = watch(command, on_gpu=False, until=(tmp_path / "done").exists, cwd=tmp_path)
    assert (done.status, done.output) == (0, "begun\n")
