"""Several sets in one run, their evaluation, and the commands that compare, debug and clean runs."""

import io
import json
import os
import pdb
import shutil
import signal
import sys
from statistics import fmean, stdev

import pyarrow.parquet as pq
import pytest
import torch
import transformers

from checkpoints.run_folder import RunFolder
from gpu.models.megatron import acceptance
from grpo.errors import RewardFailed
from tests.support.inline_cluster import Killed
from tests.support.models import COMMON, byte_tokenizer
from tests.support.needs import require_module
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = pytest.mark.slow

REWARDS = """
def letters(completion, **row):
    print("letters got", len(completion))
    return sum(c.isalpha() for c in completion) / 8

def easy(completion, n):
    return {"score": float(n < 2 or len(completion) % 2), "extracted": "right" if n < 2 else len(completion) % 2}

class Echo:
    def reset(self, **row):
        return "Say it twice."

    def step(self, action):
        return "Again.", float(len(action) % 2), False
"""
DATA = """data={rest_solved: 1,
    train: [{name: words, source: train.jsonl, weight: 2},
            {name: sums, source: sums.jsonl, template: "Add {{ n }}.", rewards: [rewards.py:easy]},
            {name: game, source: sums.jsonl, template: "Play {{ n }}.", rewards: [], environment: "rewards.py:Echo"}],
    eval: [{name: words, source: eval.jsonl}, {name: sums, source: more.jsonl}]}"""
MIXED = (
    DATA,
    "rollout={prompts: 4, max_new_tokens: 48}",
    "turns={max: 2, max_reply_tokens: 6}",
    "evaluate={samples: 4, temperature: 1, pass_at: [1, 4], max_new_tokens: 8}",
    "steps=6",
)


@pytest.fixture
def mixed(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write_reward(REWARDS)
    project.write_rows("sums.jsonl", [{"n": n} for n in range(3)])
    project.write_rows("more.jsonl", [{"n": n} for n in (-1, 10, 11, 12)])
    return project


def test_a_killed_mixed_run_ends_bit_for_bit_and_reports_by_set(mixed, inline, grpoflow):
    mixed.flow(*MIXED, output="calm")
    inline.kill_worker("train", call=2)
    inline.kill_worker("generate", call=3)
    inline.kill_flow("train", call=7)
    with pytest.raises(Killed):
        mixed.flow(*MIXED)
    mixed.flow(*MIXED)
    assert mixed.weights() == mixed.weights("calm") and mixed.learning() == mixed.learning("calm")

    _, *lines = mixed.learning()
    assert {tuple(line[f"train/{name}/prompts"] for name in ("words", "sums", "game")) for line in lines} == {(2, 1, 1)}
    assert sum(line["rested"] for line in lines) > 0 and {line["unscored/easy"] for line in lines} == {0}
    rows = pq.read_table(mixed.folder.rollouts.path(6)).to_pylist()
    own = {name: [row for row in rows if row["set"] == name] for name in ("words", "sums", "game")}
    assert [{(r["prompt"][:3], r["episode"] is not None) for r in some} for some in own.values()] == [
        *({("Say", False)}, {("Add", False)}, {("Pla", True)})
    ]
    assert all(row["reward"] == row["reward/easy"] and row["reward/letters"] is None for row in own["sums"])
    assert lines[-1]["train/words/reward"] == pytest.approx(fmean(row["reward"] for row in own["words"]))

    held = [row for row in pq.read_table(mixed.folder.evaluations.path(6)).to_pylist() if row["set"] == "sums"]
    passed = [[row["reward"] for row in held[at : at + 4]] for at in range(0, 16, 4)]
    votes = [1 if sum(some) > 2 else 0.5 if sum(some) == 2 else 0 for some in passed]
    expected = {
        "reward": [*map(fmean, passed)],
        "pass@1": [*map(fmean, passed)],
        "pass@4": [*map(max, passed)],
        "maj@4": votes,
    }
    for key, values in expected.items():
        found = lines[-1][f"eval/sums/{key}"], lines[-1][f"eval/sums/{key}_stderr"]
        assert found == pytest.approx((fmean(values), stdev(values) / 2))
    assert "eval/words/maj@4" not in lines[-1] and held[0]["extracted"] == "right"

    assert "maj@4" in grpoflow("status", "run") and "The set sums" in mixed.folder.report.read_text()
    shown = grpoflow("samples", "run", "--set", "sums")
    assert "Add " in shown and "Say " not in shown and "letters" not in shown
    card = (mixed.folder.model / "README.md").read_text()
    assert "| sums | " in card and "Add {{ n }}." in card and str(mixed.path) not in card
    assert "train/sums: 3 rows, 25% of a step, 2 epochs, scored by easy" in grpoflow("check", "recipe.yaml", *MIXED)
    assert "`data.train.words.weight`" in grpoflow(
        "check", "recipe.yaml", *MIXED, "data.train.words.weight=3", status=2
    )
    detached = "algorithm.loss=tests.support.methods:detached", "output=other"
    assert "has no gradient" in grpoflow("check", "recipe.yaml", *detached, status=2)
    assert "has rewards of its own" in grpoflow("rescore", "run", "rewards=[exact]", status=2)
    doubled = "data.train.words.rewards=[{name: rewards.py:letters, weight: 2}]"
    changed = sum(row["reward"] > 0 for row in own["words"])
    assert f" {changed} of 16 scores would change" in grpoflow("rescore", "run", doubled)
    assert "cannot be matched" in grpoflow("rescore", "run", "--eval", "evaluate.prompts=2", status=2)
    shutil.move(mixed.path, moved := mixed.path.with_name(f"{mixed.path.name}-moved"))
    assert RunFolder(moved / "run").require_record().recipe.sets[1].source == str(moved / "sums.jsonl")


def test_eval_judges_a_checkpoint_without_a_trainer_and_the_best_one_is_by_the_named_metric(mixed, inline, grpoflow):
    sampled = "evaluate={samples: 4, temperature: 1, pass_at: [2], every: 1}", "generator.max_batch=4"
    mixed.flow(*sampled, "checkpoint={every: 1, keep: 4}")
    lines = mixed.folder.metrics.read()
    for line in lines:
        line["eval/pass@2"], line["eval/reward"] = (
            float(line["step"] == 2),
            line["eval/reward"] + 9 * (line["step"] == 3),
        )
    mixed.folder.metrics.replace(lines)
    assert "Published step 2" in grpoflow("publish", "run", "--metric", "eval/pass@2", "--to", "second")
    assert "no evaluation metric `eval/pass@3`" in grpoflow(
        "publish", "run", "--metric", "eval/pass@3", "--to", "x", status=2
    )
    assert "holds a run that trains" in grpoflow("eval", "recipe.yaml", *sampled, status=2)

    inline.calls.clear()
    inline.kill_flow("generate", call=3)
    asked = ("eval", "recipe.yaml", *sampled, "model.name=run/best", "output=judged", "data.train=null")
    with pytest.raises(Killed):
        grpoflow(*asked)
    assert "pass@2" in grpoflow(*asked) and inline.count("generate") < 3 + 3  # Not all three prompts again.
    judged = RunFolder(mixed.path / "judged")
    assert not inline.count("start_trainer")
    assert [rank.role for rank in judged.require_record().placement] == ["generator"]
    ours, theirs = (
        pq.read_table(file)["completion_ids"] for file in (judged.evaluations.path(0), mixed.folder.evaluations.path(3))
    )
    assert ours == theirs and len(ours) == 12 and not judged.model.exists()
    assert "another `model.name`" in grpoflow(*asked, "model.name=run/last", status=2)
    assert "`pass_mark`" in grpoflow(*asked, "rewards=[{name: rewards.py:letters, pass_mark: 0.1}]", status=2)

    mixed.flow(*sampled, "branch_from=run/best", "steps=5", output="branch")
    assert RunFolder(mixed.path / "branch").require_record().recipe.branch_from.endswith("step-000003")


def test_a_run_goes_on_from_its_evaluation_as_if_it_had_begun_with_it(mixed, inline, grpoflow):
    grpoflow("eval", "recipe.yaml")
    mixed.flow()
    mixed.flow(output="calm")
    assert mixed.weights() == mixed.weights("calm") and mixed.learning() == mixed.learning("calm")


def test_rewards_are_debugged_and_runs_compared_and_cleaned(mixed, inline, grpoflow, monkeypatch):
    mixed.flow()
    mixed.flow("seed=1", "steps=2", output="other")
    assert "0 of 12 scores would change" in (output := grpoflow("rescore", "run")) and "letters got" in output
    rows = pq.read_table(mixed.folder.rollouts.path(2)).to_pylist()
    (mixed.path / "new.py").write_text(REWARDS.replace("/ 8", "/ 8 + (len(completion) % 2)"))
    output = grpoflow("rescore", "run", "--step", "2", "rewards=[new.py:letters]")
    assert f"Step 2: {sum(len(row['completion']) % 2 for row in rows)} of 12 scores would change" in output
    mixed.write_reward("def letters(completion, n):\n    breakpoint()\n    return 1 / 0")
    monkeypatch.setattr("sys.stdin", io.StringIO("p 'seen', n + 1000\nc\n"))
    monkeypatch.setattr("sys.breakpointhook", _stop_in_pdb)
    output = grpoflow("rescore", "run", status=1)
    assert "('seen', 100" in output and "raised ZeroDivisionError" in output
    assert "run/logs/scorer-0-attempt-1.log\n                 output of scorer" in grpoflow("status", "run")

    means = [fmean(line["reward/letters"] for line in mixed.learning(name)[1:3]) for name in ("run", "other")]
    table = " ".join(grpoflow("status", "run", "other").split())
    assert (
        "reward/letters, steps 1 to 2 {:.3f} {:.3f}".format(*means) in table and "eval/reward/letters, step 2" in table
    )
    assert (
        f"Seeds 0, 1 reward/letters, steps 1 to 2 {fmean(means):.3f} ± {stdev(means):.3f}" in table and "Size" in table
    )

    assert "step-000004" in grpoflow("clean", "run") and mixed.folder.checkpoints.steps() == [2, 4]
    assert "step-000004" not in grpoflow("clean", "run", "--keep-last")
    (mixed.path / "other/model/model.safetensors").write_bytes(b"")
    with mixed.folder.locked():
        assert "left alone" in grpoflow("clean", "run", "--yes") and mixed.folder.checkpoints.steps() == [2, 4]
    assert "Freed" in grpoflow("clean", "run", "other", "--yes") and 4 not in mixed.folder.checkpoints.steps()
    assert RunFolder(mixed.path / "other").checkpoints.steps() == [2] and "is whole" in grpoflow("verify", "run")
    assert "Its weights are in" in grpoflow("eval", "recipe.yaml", "model.name=run/last", "output=x", status=2)


def test_a_small_sets_reward_may_not_fail_for_a_share_of_the_whole_batch(mixed, inline):
    mixed.write_reward(REWARDS + "\ndef broken(completion):\n    raise ValueError('down')")
    rare = "{name: rare, source: eval.jsonl, rewards: [{name: rewards.py:broken, max_missing: 0.5}]}"
    with pytest.raises(RewardFailed, match="3 of 4 completions have failed"):
        mixed.flow(
            f"data={{eval: null, train: [{{name: a, source: train.jsonl, weight: 3}}, {rare}]}}", "rollout.prompts=4"
        )


def _stop_in_pdb():
    """pytest has put its own debugger in the place of Python's."""
    pdb.Pdb(nosigint=True, readrc=False).set_trace(sys._getframe(1))


def test_a_sequence_classifier_is_a_reward(mixed, inline, grpoflow):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("llama", **COMMON, num_labels=1)
    (judge := transformers.AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained("judge")
    (tokenizer := byte_tokenizer()).save_pretrained("judge")
    mixed.flow("rewards=[{name: reward_model, args: {model: judge}}]", "steps=1", "data.eval=null")
    for row in pq.read_table(mixed.folder.rollouts.path(1)).to_pylist():
        said = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        expected = judge(**tokenizer.apply_chat_template(said, return_tensors="pt")).logits.item()
        assert row["reward"] == pytest.approx(expected, abs=1e-5)
    wrong = json.dumps([{"name": "reward_model", "args": {"model": str(mixed.folder.model)}}])
    assert "no sequence classifier" in grpoflow("check", "recipe.yaml", f"rewards={wrong}", "output=x", status=2)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["vllm", "megatron"])
def test_every_generator_evaluates_without_a_trainer_and_a_lost_engine_is_replaced(mixed, forked, monkeypatch, backend):
    require_module(backend)
    monkeypatch.setattr(acceptance, "_megatrons_device", lambda: "cpu")  # The workers have the stand-in.
    mixed.flow("steps=0", output="torch")
    forked.before("generate", lambda: os.kill(mixed.worker("generator").pid, signal.SIGKILL))
    mixed.flow("steps=0", f"generator.backend={backend}", *[ENGINE_ON_CPU] * (backend == "vllm"))
    ours, theirs = (pq.read_table(mixed.path / name / "evaluations/step-000000.parquet") for name in ("run", "torch"))
    assert ours["completion_ids"] == theirs["completion_ids"] and len(mixed.events("fault")) == 1
