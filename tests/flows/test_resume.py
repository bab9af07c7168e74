"""The real flow on a real Prefect server, with its workers in this process."""

import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from checkpoints.store import verify_checkpoint
from flows.cli import main
from gpu.generators.torch_generator import TorchGenerator
from grpo.errors import BadInput, RefitFailed, RetriesSpent, RewardFailed, UnsoundStep
from tests.support.inline_cluster import Killed
from tests.support.models import save_tiny_model
from tests.support.project import Project

pytestmark = pytest.mark.slow

# Everything that a resume could get wrong.
DEMANDING = (
    "steps=6",
    "algorithm.kl=0.1",
    "optimizer={schedule: cosine, warmup_steps: 2}",
    "checkpoint={every: 3, keep: 1}",
)
APART = "generator.colocated=false"
_undisturbed = {}


def undisturbed(project, *overrides):
    if overrides not in _undisturbed:
        shutil.rmtree(project.path / "undisturbed", ignore_errors=True)  # A test may ask for two.
        project.flow(*overrides, output="undisturbed")
        _undisturbed[overrides] = project.weights("undisturbed"), project.learning("undisturbed")
    return _undisturbed[overrides]


def interrupt(project, inline, method, call, *overrides):
    inline.kill_flow(method, call=call)
    with pytest.raises(Killed):
        project.flow(*overrides)
    assert (project.folder.require_record().state, inline.is_reserved) == ("cancelled", False)


def test_a_run_leaves_what_the_manual_says(project, inline):
    summary = project.flow()
    record, lines = json.loads(project.folder.record_file.read_text()), project.folder.metrics.read()
    assert (record["format"], record["state"], record["step"], record["cause"]) == (2, "completed", 4, None)
    assert [line["step"] for line in lines] == [0, 1, 2, 3, 4]
    assert list(summary.evaluations) == [line["step"] for line in lines if "eval/reward" in line] == [0, 2, 4]
    names = "reward/mean loss grad_norm lr kl logprob_error time/generate time/score time/train time/refit time/step"
    assert all(isinstance(line[name], float) for line in lines[1:] for name in names.split())
    rows = pq.read_table(project.folder.path / "rollouts" / "step-000001.parquet").to_pylist()
    assert len(rows) == 12
    assert all(row["reward"] == sum(map(str.isalpha, row["completion"])) / 8 for row in rows)
    assert sum(row["reward"] for row in rows) / 12 == pytest.approx(lines[1]["reward/mean"])
    assert verify_checkpoint(project.folder.checkpoints.path(4)).metrics == lines[4]
    project.flow()
    assert inline.reservations == 1


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("generate", 1),
        ("score", 3),
        ("train", 2),
        ("begin_save", 1),
        ("finished_save", 1),
        ("train", 5),
        ("generate", 10),
        ("begin_save", 2),
    ],
)
def test_a_resumed_run_ends_as_an_undisturbed_one_and_generates_nothing_twice(project, inline, method, call):
    expected = undisturbed(project, *DEMANDING)
    inline.calls.clear()
    interrupt(project, inline, method, call, *DEMANDING)
    project.flow(*DEMANDING)
    assert (project.weights(), project.learning()) == expected
    assert inline.count("generate") == 6 + 4 + (method == "generate")


def test_workers_that_die_in_every_kind_of_call_are_replaced(project, inline):
    expected = undisturbed(project, *DEMANDING)
    deaths = {
        "start_trainer": 1,
        "generate": 4,
        "score": 2,
        "poll_scores": 4,
        "train": 5,
        "send_weights": 2,
        "receive_weights": 5,
    }
    deaths |= {
        "finish_refit": 4,
        "prepare_receiving": 3,
        "compact": 2,
        "begin_save": 1,
        "finished_save": 2,
        "start_generator": 2,
        "__init__": 2,
    }
    for method, call in deaths.items():
        inline.kill_worker(method, call=call)
    project.flow(*DEMANDING, APART)
    assert (project.weights(), project.learning()) == expected
    assert len(project.events("fault")) == len(deaths)


def test_a_fault_that_does_not_pass_ends_the_run_and_status_shows_the_first_worker(project, inline, capsys):
    for call in (2, 4, 6):
        inline.kill_worker("train", call=call)
    with pytest.raises(RetriesSpent, match="`train` at step 2 failed: The worker trainer-0-attempt-3 has died"):
        project.flow("recovery.retries=2")
    assert main(["status", str(project.folder.path)]) == 0
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("failed", "`train` at step 2", "on this-host", "output of trainer-0-attempt-1")
    )


def test_a_mended_reward_scores_again_from_the_first_step_not_applied(project, inline):
    project.write_reward(
        "calls = 0\ndef letters(completion, n):\n    global calls\n    calls += n < 100\n"
        "    assert calls <= 24, 'too late'\n    return len(completion)"
    )
    with pytest.raises(RewardFailed, match=r"`score` at step 3 failed: On .*train\.jsonl, row \d.*too late"):
        project.flow()
    assert not project.events("fault")
    generated, before = inline.count("generate"), project.learning()
    project.write_reward("def letters(completion): return -len(completion)")
    project.flow()
    assert inline.count("generate") - generated == 2  # Step 4, and the last evaluation.
    assert project.learning()[:3] == before
    assert [line["reward/mean"] > 0 for line in project.learning()[1:]] == [True, True, False, False]


def test_a_scored_step_that_is_not_applied_is_scored_again_with_a_changed_reward(project, inline):
    interrupt(project, inline, "train", 3)
    project.write_reward("def letters(completion): return -1 - len(completion)")
    project.flow()
    assert [line["reward/mean"] > 0 for line in project.learning()[1:]] == [True, True, False, False]


def test_changed_training_settings_go_back_to_the_last_checkpoint_and_are_recorded(project, inline):
    settings = ("steps=6", "checkpoint.every=3")
    interrupt(project, inline, "train", 6, *settings)
    project.flow(*settings, "optimizer.lr=2e-3")
    assert [line["lr"] for line in project.learning()[1:]] == [1e-3] * 3 + [2e-3] * 3
    assert len(list((project.folder.path / "set-aside").glob("rollouts-*"))) == 3
    assert [(event["key"], event["new"]) for event in project.events("changed")] == [("optimizer.lr", 2e-3)]


def test_settings_that_change_only_speed_keep_every_rollout(project, inline):
    interrupt(project, inline, "train", 4, "checkpoint.every=4")
    project.flow("checkpoint.every=4", "trainer.microbatch_tokens=64", APART)
    assert inline.count("generate") == 4 + 3


@pytest.mark.parametrize("key", ["model.name", "data.train", "data.eval", "seed"])
def test_another_model_data_set_or_seed_is_refused_by_name(project, inline, key):
    interrupt(project, inline, "train", 2)
    project.write_rows("other.jsonl", [{"prompt": "Something else"}])
    other = {"model.name": save_tiny_model("llama", project.path / "other", seed=1), "seed": 1}
    before = project.folder.record_file.read_bytes()
    with pytest.raises(BadInput, match=f"another `{key}`"):
        project.flow(f"{key}={other.get(key, project.path / 'other.jsonl')}")
    assert project.folder.record_file.read_bytes() == before


def test_a_moved_project_resumes(project, inline, tiny, tmp_path_factory):
    expected = undisturbed(project)
    interrupt(project, inline, "train", 4)
    moved = Project(tmp_path_factory.mktemp("moved"), shutil.copytree(tiny(), project.path / "copy"))
    shutil.move(project.folder.path, moved.folder.path)
    moved.flow()
    assert (moved.weights(), moved.learning()) == expected


def test_a_finished_run_can_be_extended_and_not_otherwise_changed(project, inline):
    project.flow("steps=2")
    for change in ("optimizer.lr=1", "steps=1"):
        with pytest.raises(BadInput, match=f"has finished.*`{change.partition('=')[0]}`. Choose a new `output`"):
            project.flow("steps=2", change)
    project.flow()
    assert (project.weights(), project.learning()) == undisturbed(project)


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(project, inline):
    expected = undisturbed(project)
    project.flow("steps=3")
    (project.folder.checkpoints.path(3) / "optimizer" / ".metadata").write_bytes(b"")
    inline.calls.clear()
    project.flow()
    assert project.weights() == expected[0]
    assert (inline.count("train"), inline.count("generate")) == (2, 2)
    assert "step-000003 is damaged: optimizer/.metadata" in project.events("set aside")[0]["message"]


def test_a_damaged_journal_entry_is_generated_again(project, inline):
    expected = undisturbed(project)
    interrupt(project, inline, "train", 4)
    project.folder.rollouts.path(3).write_bytes(b"PAR1")
    project.flow()
    assert (project.weights(), project.learning()) == expected


def test_a_refit_that_moves_nothing_stops_the_run_at_once(project, inline, monkeypatch):
    monkeypatch.setattr(TorchGenerator, "load", lambda self, tensors: None)
    with pytest.raises(RefitFailed, match=r"`refit` at step 1 failed: .* differ from the trainer's"):
        project.flow(APART, "checkpoint.every=1")
    assert (inline.count("prepare_sending"), project.folder.checkpoints.steps()) == (1, [1])


def test_rollouts_with_a_logprob_gap_are_set_aside_so_that_a_retry_does_not_replay_them(project, inline, monkeypatch):
    expected, stream = undisturbed(project), TorchGenerator.stream
    with monkeypatch.context() as patch:
        patch.setattr(
            TorchGenerator,
            "stream",
            lambda self, sampling, stop: stream(self, replace(sampling, temperature=sampling.temperature / 2), stop),
        )
        with pytest.raises(UnsoundStep, match="`train` at step 1 failed: The trainer's log-probabilities differ"):
            project.flow()
    assert (project.folder.rollouts.steps(), project.folder.require_record().step) == ([], 0)
    project.flow()
    assert (project.weights(), project.learning()) == expected


def test_a_branch_goes_on_from_a_checkpoint_with_the_same_or_another_seed(project, inline):
    project.flow()
    origin = f"branch_from={project.folder.checkpoints.path(2)}"
    project.flow(origin, output="same")
    assert (project.weights("same"), project.learning("same")) == (project.weights(), project.learning())
    project.flow(origin, "seed=5", output="other")
    assert project.learning("other")[:3] == project.learning()[:3]
    assert project.weights("other") != project.weights()
    with pytest.raises(BadInput, match="`steps` must be higher"):
        project.flow(origin, "steps=2", output="short")


def test_a_step_can_be_skipped_after_it_was_applied_but_not_after_it_was_saved(project, inline):
    interrupt(project, inline, "train", 4)
    with pytest.raises(BadInput, match="already in the checkpoint of step 2"):
        project.flow("skip_steps=[1]")
    project.flow("skip_steps=[3]")
    assert project.learning()[3] == {"step": 3, "skipped": True}
    assert (project.weights(), project.learning()) == undisturbed(project, "skip_steps=[3]")
    assert project.weights() != undisturbed(project)[0]


def test_prompts_that_are_too_long_are_left_out(project, inline, capsys):
    project.write_rows("train.jsonl", [{"prompt": "short"}, {"prompt": "long " * 40}])
    project.flow("data.max_prompt_tokens=100")
    assert {group.prompt for step in (1, 2, 3) for group in project.folder.rollouts.read(step).groups} == {"short"}


def test_a_run_cut_short_by_lowering_steps_gets_its_last_evaluation(project, inline):
    interrupt(project, inline, "train", 4, "checkpoint.every=1")
    assert list(project.flow("checkpoint.every=1", "steps=3").evaluations) == [0, 2, 3]
    assert project.weights() == undisturbed(project, "steps=3")[0]


def test_a_replay_saves_a_checkpoint_once(project, inline):
    interrupt(project, inline, "begin_save", 1)
    inline.calls.clear()
    project.flow()
    assert inline.count("begin_save") == 2
