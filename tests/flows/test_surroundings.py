"""What is done to a run from outside: to its files, its model and its terminal. The workers are in this process."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelling

from benchmarks.source_tree import COMMAND
from checkpoints import saving
from checkpoints.files import whole_folder
from checkpoints.store import verify_checkpoint
from grpo.errors import Damaged, FolderLost, NightFailed, RewardFailed
from tasks import server_link
from tests.flows.test_nightly import latest, write_suite
from tests.flows.test_resume import APART, DEMANDING, interrupt, undisturbed
from tests.support.inline_cluster import Killed
from tests.support.needs import unshared

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "how", "method"), [("model.safetensors", "changed", "train"), ("tokenizer.json", "deleted", "witness")]
)
def test_a_change_to_the_base_model_stops_the_run_and_nothing_made_from_it_stays(
    project, inline, tiny, name, how, method
):
    expected, model = undisturbed(project, *DEMANDING), shutil.copytree(tiny(), project.path / "model")

    def spoil(_):
        content = (model / name).read_bytes()
        (model / name).unlink() if how == "deleted" else (model / name).write_bytes(content[:-64] + bytes(64))

    inline.before(method, spoil)
    inline.kill_worker("train", call=1 if method == "train" else 99)
    with pytest.raises(Damaged, match=f"{how}: {name}"):
        project.flow(*DEMANDING, f"model.name={model}")
    assert not list(project.folder.checkpoints.folder.glob("*"))
    shutil.copyfile(tiny() / name, model / name)
    project.flow(*DEMANDING, f"model.name={model}")
    assert (project.weights(), project.learning()) == expected


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [("llama", "tokenizer.json", None), ("llama", "tokenizer.json", "{"), ("idefics3", "*processor_config.json", None)],
)
def test_verify_requires_all_that_loading_needs(grpoflow, tiny, tmp_path, kind, name, content):
    model = shutil.copytree(tiny(kind), tmp_path / "model")
    assert "is whole" in grpoflow("verify", str(model))
    for file in model.glob(name):
        file.write_text(content) if content else file.unlink()
    assert "tokenizer" in grpoflow("verify", str(model), status=1)


@pytest.mark.parametrize("clean_up_fails", [False, True])
def test_a_signal_stops_the_run_also_in_the_middle_of_sending_a_call(project, inline, clean_up_fails):
    def interrupt_it(_):
        try:
            raise KeyboardInterrupt
        finally:
            assert not clean_up_fails

    inline.before("score", interrupt_it, call=2)
    with pytest.raises(KeyboardInterrupt):
        project.flow()
    assert (project.folder.require_record().state, project.events("fault")) == ("cancelled", [])


def test_a_checkpoint_counts_as_soon_as_it_is_written_even_in_the_middle_of_an_evaluation(project, inline, monkeypatch):
    settings, write, evaluating = ("generator.max_batch=4", "steps=2"), saving.write_dcp_share, threading.Event()
    project.write_rows("eval.jsonl", [{"prompt": f"And {n}?"} for n in range(80)])
    monkeypatch.setattr(saving, "write_dcp_share", lambda *arguments: evaluating.wait(60) and write(*arguments))
    inline.saves_are_prompt = False

    def kill_once_it_is_there(_):
        if project.folder.checkpoints.steps():
            raise Killed
        evaluating.set()
        time.sleep(0.3)
        inline.before("generate", kill_once_it_is_there)

    inline.before("begin_save", lambda _: inline.before("generate", kill_once_it_is_there))
    with pytest.raises(Killed):
        project.flow(*settings)
    assert (project.folder.checkpoints.steps(), project.folder.metrics.read()[-1]["step"]) == ([2], 1)
    inline.calls.clear()
    project.flow(*settings)
    assert (inline.count("train"), inline.count("begin_save")) == (0, 0)
    assert verify_checkpoint(project.folder.checkpoints.path(2)).metrics == project.folder.metrics.read()[-1]


@pytest.mark.parametrize("method", ["generate", "train"])
def test_a_run_whose_folder_is_moved_stops_at_once_and_leaves_the_next_one_alone(project, inline, method):
    expected, moved = undisturbed(project, *DEMANDING), project.path / "moved"

    def move(_):
        project.folder.path.rename(moved)
        project.folder.path.mkdir()
        (project.folder.path / ".lock").touch()

    inline.before(method, move, call=4)
    with pytest.raises(FolderLost, match="was deleted or moved while it was in use"):
        project.flow(*DEMANDING)
    assert ([file.name for file in project.folder.path.iterdir()], inline.is_reserved) == ([".lock"], False)
    project.flow(*DEMANDING, output="moved")
    assert (project.weights("moved"), project.learning("moved")) == expected


def test_deleted_metrics_are_rebuilt_during_a_run_on_a_resume_and_after_its_end(project, inline, grpoflow):
    expected = undisturbed(project, *DEMANDING)
    inline.before("train", lambda _: project.folder.metrics.path.unlink(), call=2)
    interrupt(project, inline, "train", 6, *DEMANDING)
    timed = project.folder.metrics.read()[:4]
    for _ in range(2):
        project.folder.metrics.path.unlink()
        project.flow(*DEMANDING)
        assert ((project.weights(), project.learning()), project.folder.metrics.read()[:4]) == (expected, timed)
    assert "completed" in grpoflow("status", str(project.folder.path))


def test_a_copy_of_a_live_run_resumes_whichever_moment_each_part_is_from(project, inline):
    expected, moments, rng = undisturbed(project, *DEMANDING), [], random.Random(0)

    def copy(_):
        moments.append(shutil.copytree(project.folder.path, project.path / f"moment-{len(moments)}"))

    for method, call in [("score", 2), ("train", 2), ("join_save", 1), ("generate", 8), ("train", 6)]:
        inline.before(method, copy, call=call)
    project.flow(*DEMANDING)
    parts = ["run.json", "metrics.jsonl", "events.jsonl", "rollouts", "evaluations", "checkpoints"]
    for trial in range(4):
        mixed = project.path / f"mixed-{trial}"
        mixed.mkdir()
        for part, moment in zip(parts, chosen := rng.choices(moments, k=len(parts)), strict=True):
            if (moment / part).exists():
                (shutil.copytree if (moment / part).is_dir() else shutil.copy)(moment / part, mixed / part)
        project.flow(*DEMANDING, output=mixed.name)
        assert (project.weights(mixed.name), project.learning(mixed.name)) == expected, chosen


@pytest.mark.parametrize(
    "method",
    ["__init__", "verify_checkpoint", "start_trainer", "train", "prepare_sending", "send_weights", "finish_refit"],
)
def test_a_second_fault_in_any_part_of_a_recovery_changes_nothing(project, inline, method):
    expected = undisturbed(project, *DEMANDING)
    inline.before("train", lambda _: inline.kill_worker(method), call=5)
    inline.kill_worker("train", call=5)
    project.flow(*DEMANDING, APART)
    assert ((project.weights(), project.learning()), len(project.events("fault"))) == (expected, 2)


def test_a_row_whose_episodes_are_always_killed_is_named_and_the_run_finishes(project, inline):
    (project.path / "game.py").write_text(
        "import os\nclass Game:\n    def reset(self, n): self.n = n\n"
        "    def step(self, action): return os.kill(os.getpid(), 9) if self.n == 3 else ('', 1, True)"
    )
    project.flow(f"environment={project.path}/game.py:Game", "data.eval=null", "steps=1", "rollout.prompts=5")
    (warning,) = (event["message"] for event in project.events("warning") if "episodes" in event["message"])
    assert "train.jsonl, row 4, the environment's `step` was killed twice by SIGKILL" in warning
    assert not project.events("fault")


def test_half_a_character_in_an_exception_is_shown_escaped(project, inline, grpoflow):
    project.write_reward(
        "def letters(completion, n):\n    if n < 100: raise ValueError('half \\ud83d')\n"
        "    return {'score': 1, '\\udc00': 2}"
    )
    with pytest.raises(RewardFailed, match=r"half \\ud83d"):
        project.flow()
    assert "half \\ud83d" in grpoflow("status", str(project.folder.path))


def test_a_line_of_another_shape_is_named_by_every_command(project, inline, grpoflow):
    project.flow("steps=1", "publish.enabled=false")
    flawed = ["[]", "7", "{}", '{"step": "1"}', '{"step": 1, "eval/series": 0}', '{"event": "fault", "message": "x"}']
    for file in (project.folder.metrics.path, project.folder.events.path):
        sound = file.read_text() if file.exists() else ""
        for line in [*flawed, "[" * 10**5]:
            file.write_text(f"{line}\n{sound}")
            assert f"{file}, line 1 " in grpoflow("status", str(project.folder.path), status=1)
        assert f"{file}, line 1 " in grpoflow("resume", str(project.folder.path), "steps=2", status=1)
        file.write_text(sound)


@pytest.mark.parametrize("redirection", [">&-", "2>&1 | true"])
def test_the_exit_status_is_the_runs_own_when_nobody_reads_its_output(served, redirection):
    (served.path / "train.jsonl").unlink()
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash", *COMMAND, "run", "recipe.yaml"]
    done = subprocess.run(command, cwd=served.path, env=served.env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr


def test_too_small_a_folder_for_temporary_files_is_refused_with_the_remedy(project):
    (project.path / "tmp").mkdir()
    script = 'mount -t tmpfs -o size=1m tmpfs tmp && TMPDIR=$PWD/tmp exec "$@"'
    shown = project.command("run", "recipe.yaml", status=1, prefix=[*unshared("--mount"), "sh", "-c", script, "sh"])
    assert "tmp has 1 MB free" in shown and "TMPDIR" in shown


def test_the_next_publication_removes_the_scratch_of_a_killed_one_but_not_of_a_live_one(project):
    program = "import os, pathlib, checkpoints.files as f\nwith f.whole_folder(pathlib.Path('out/m')): os.abort()"
    subprocess.run([sys.executable, "-c", program], cwd=project.path, env=project.env)
    (left,) = (path for path in (project.path / "out").iterdir() if path.is_dir())
    with whole_folder(project.path / "out" / "m") as live, whole_folder(project.path / "out" / "m"):
        assert (left.exists(), live.exists()) == (False, True)
    assert os.listdir(project.path / "out") == ["m"]  # noqa: PTH208


def test_cancel_on_a_case_stops_it_and_the_night_goes_on(project, inline, monkeypatch):
    from flows.nightly import nightly

    monkeypatch.setattr(server_link, "_POLL_SECONDS", 0.1)
    monkeypatch.chdir(project.path)
    write_suite(project, {"name": "unwanted", "overrides": ["steps=1000"]}, {"name": "wanted"})
    case = FlowRunFilter.model_validate({"name": {"any_": ["unwanted"]}})
    with get_client(sync_client=True) as client:
        inline.before("train", lambda _: client.set_flow_run_state(*ids(client, case), Cancelling()))
        with pytest.raises(NightFailed, match="1 passed"):
            nightly("suite.yaml")
        assert client.read_flow_run(*ids(client, case)).state.is_cancelled()
    night, results = latest(project)
    assert results["wanted"].verdict == "passed"
    assert night.run("unwanted", 1).require_record().state == "cancelled"


def ids(client, wanted):
    return [run.id for run in client.read_flow_runs(flow_run_filter=wanted)]
