import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from checkpoints.run_folder import RunFolder
from gpu.models.megatron import acceptance
from grpo.errors import BadInput
from tests.support.inline_cluster import Killed
from tests.support.models import byte_tokenizer, save_tiny_model
from tests.support.needs import long, require_module
from tests.support.parts import plain_logprobs, plain_model

pytestmark = pytest.mark.slow

SFT = ("algorithm.name=sft", "rewards=[]", "rollout.group=8", "optimizer.lr=3e-3")
DISTILL = ("algorithm.name=distill", "teacher.name=teacher", "rewards=[]")


@pytest.fixture
def taught(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name, numbers in (("train.jsonl", range(5)), ("eval.jsonl", range(100, 103))):
        project.write_rows(name, [{"prompt": f"Say {n}.", "completion": "Fine" + "!" * (n % 3)} for n in numbers])
    save_tiny_model("qwen3", project.path / "teacher", seed=1)
    return project


def held_out_loss(folder, model):
    rows = pq.read_table(folder.evaluations.path(folder.require_record().step)).to_pylist()
    return (
        -torch.cat([plain_logprobs(plain_model(model), r["prompt_ids"], r["completion_ids"]) for r in rows])
        .mean()
        .item()
    )


def require_the_teachers_logprobs(folder, teacher, step):
    rows, model = pq.read_table(folder.rollouts.path(step)).to_pylist(), plain_model(teacher)
    for row in rows:
        expected = plain_logprobs(model, row["prompt_ids"], row["completion_ids"]).detach()
        np.testing.assert_allclose(row["teacher_logprobs"], expected, atol=1e-4)
    gaps = np.concatenate([np.subtract(row["logprobs"], row["teacher_logprobs"]) for row in rows])
    assert folder.metrics.read()[step]["teacher_kl"] == pytest.approx(gaps.mean(), abs=1e-5)


def test_sft_needs_no_generator_survives_kills_and_its_model_starts_a_grpo_run(taught, inline, grpoflow):
    assert "[trained:  Fine\n" in grpoflow("check", "recipe.yaml", *SFT)
    taught.flow(*SFT, output="calm")
    inline.kill_worker("write_demonstrations", call=2)
    inline.kill_worker("measure_demonstrations", call=2)
    inline.kill_flow("train", call=5)
    with pytest.raises(Killed):
        taught.flow(*SFT)
    taught.flow(*SFT)
    assert taught.weights() == taught.weights("calm") and taught.learning() == taught.learning("calm")
    assert not inline.count("start_generator") and not taught.events("warning")
    assert [rank.role for rank in taught.folder.require_record().placement] == ["trainer"]
    first, *_, last = taught.learning()
    assert last["eval/loss"] == pytest.approx(held_out_loss(taught.folder, taught.folder.model), abs=1e-4)
    assert last["eval/loss"] < first["eval/loss"] - 1 and f"loss {last['eval/loss']:.3f} at step 4" in grpoflow(
        "status", "run"
    )
    assert "Published step 4" in grpoflow("publish", "run", "--checkpoint", "best", "--to", "best")
    assert taught.flow("model.name=run/model", "steps=1", output="grpo").steps == 1
    with pytest.raises(BadInput, match=r"another `algorithm\.name`"):
        taught.flow("steps=6")


def test_sft_with_rewards_is_evaluated_by_sampling(taught, inline):
    taught.flow(*SFT[:1], *SFT[2:], "generator.colocated=false")
    assert [line["step"] for line in taught.learning() if line.get("eval/reward") is not None] == [0, 2, 4]
    assert inline.count("finish_refit") == 2 and "reward/mean" not in taught.learning()[1]


def test_distillation_survives_kills_and_a_replay_needs_no_teacher(taught, inline, grpoflow):
    taught.flow(*DISTILL, output="calm")
    inline.kill_worker("teach", call=2)
    inline.kill_flow("teach", call=4)
    inline.kill_flow("train", call=5)
    for _ in range(2):
        with pytest.raises(Killed):
            taught.flow(*DISTILL)
    inline.calls.clear()
    taught.flow(*DISTILL)
    assert inline.calls[: inline.calls.index("start_teacher")].count("train") == 2
    assert taught.weights() == taught.weights("calm") and taught.learning() == taught.learning("calm")
    require_the_teachers_logprobs(taught.folder, taught.path / "teacher", 2)
    assert taught.learning()[-1]["eval/loss"] > 0 and not taught.events("warning")
    assert "Its teacher was the local model `teacher`" in (taught.folder.model / "README.md").read_text()

    other = shutil.copytree(taught.path / "teacher", taught.path / "foreign")
    save_tiny_model("qwen3", taught.path / "teacher", seed=2)
    assert "another `teacher.name`: its content has changed" in grpoflow("check", "recipe.yaml", *DISTILL, status=2)
    (other / "tokenizer.json").write_text(byte_tokenizer().backend_tokenizer.to_str().replace('"a":', '"aa":'))
    refusal = grpoflow("check", "recipe.yaml", *DISTILL, "teacher.name=foreign", "output=x", status=2)
    assert f"`teacher.name`: {other} has another vocabulary" in refusal and "'a' is id 64 here" in refusal


def test_a_student_does_not_diverge_from_itself_at_any_temperature(taught, inline, tiny):
    taught.flow(*DISTILL, f"teacher.name={tiny()}", "rollout={temperature: 0.7, group: 1}", "steps=1")
    before, first = taught.learning()
    assert (before["eval/loss"], first["teacher_kl"], first["grad_norm"]) == pytest.approx((0, 0, 0), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        (["teacher={colocated: false, workers: 2}", "rollout={staleness: 1, partial: true}"], 2),
        long(["trainer.workers=2", "algorithm={name: dapo, rounds: 2, loss: 'tests.support.methods:grpo_loss'}"], 2),
        long(["generator={colocated: false}", "rollout.staleness=1", "model.lora.rank=2"], 1),
    ],
    ids=["apart, with partial rollouts", "colocated, with dynamic sampling and a custom loss", "stale, with LoRA"],
)
def test_a_teacher_is_added_to_rewards(taught, forked, settings, roles):
    taught.flow("teacher.name=teacher", "steps=2", *settings)
    assert [rank.role for rank in taught.folder.require_record().placement].count("teacher") == roles
    require_the_teachers_logprobs(taught.folder, taught.path / "teacher", 2)


@pytest.mark.long
def test_sft_on_two_pipelines_of_megatron_measures_the_held_out_loss(taught, forked, monkeypatch):
    require_module("megatron")
    monkeypatch.setattr(acceptance, "_megatrons_device", lambda: "cpu")  # The workers have the stand-in.
    taught.flow(*SFT, "steps=2", "trainer={backend: megatron, workers: 4, megatron: {pipeline_parallel: 2}}")
    last = RunFolder(taught.path / "run").metrics.read()[-1]
    assert last["eval/loss"] == pytest.approx(held_out_loss(taught.folder, taught.folder.model), abs=1e-4)
    assert len(pq.read_table(taught.folder.rollouts.path(2))) == 3
