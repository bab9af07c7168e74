"""The report in a real browser, the terminal's views, and the real trackers' clients."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from flows.cli import main
from grpo.config.recipe_files import load_recipe
from grpo.errors import Paused
from tasks.trackers import following
from tasks.trackers.follower import Follower
from tests.flows.test_resume import interrupt
from tests.support.browser import browser_page
from tests.support.needs import require_module

pytestmark = pytest.mark.slow

MARKUP = "</pre><script>document.title='run'</script><img src=x> {{ 7 * 7 }} &amp;"


def test_the_report_opens_during_and_after_a_run_and_shows_text_as_text(project, inline):
    project.write_rows("train.jsonl", [{"prompt": MARKUP, "answer": "<b>1</b>"}])
    project.write_reward("def letters(completion): return {'score': len(completion), '<i>': 1}")
    during = []
    inline.before("train", lambda _: during.append(project.folder.report.read_text()), call=2)
    inline.kill_worker("train", call=3)
    project.flow()
    assert all(text in during[0] for text in ("running", "<svg"))
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(project.folder.report.as_uri())
        text = page.locator("body").inner_text()
        assert (requests, page.title()) == ([project.folder.report.as_uri()], "run: completed at step 4")
        assert (page.locator("script, img, i").count(), page.locator("svg").count() >= 8) == (0, True)
    for shown in (MARKUP, "<b>1</b>", "Where the time went", "fault in train, step 3", "Best", "Worst", "Entropy"):
        assert shown in text


def test_status_compares_runs_by_results_and_by_the_settings_that_differ(project, inline, capsys):
    project.flow("steps=2")
    project.flow("steps=2", "algorithm.name=rloo", output="other")
    capsys.readouterr()
    assert main(["status", str(project.folder.path), str(project.path / "other")]) == 0
    rows = {line.split("  ")[0]: line.split()[-2:] for line in capsys.readouterr().out.splitlines()}
    assert (rows["State"], rows["algorithm.baseline"]) == (["completed"] * 2, ["mean", "leave_one_out"])
    assert float(rows["Reward, last 10 steps"][0]) == pytest.approx(
        sum(line["reward/mean"] for line in project.learning()[1:]) / 2, abs=1e-3
    )
    assert "optimizer.lr" not in rows


def test_each_tracker_gets_every_step_and_follows_a_run_that_goes_back(project, inline, monkeypatch):
    for name in ("wandb", "mlflow"):
        require_module(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.chdir(project.path)
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    track = f"track={json.dumps({'tensorboard': True, 'wandb': {'project': 'tests'}, 'mlflow': {'uri': 'mlruns'}})}"
    monkeypatch.setattr(following, "_INTERRUPTED_SECONDS", 60)
    interrupt(project, inline, "train", 4, track)
    project.flow(track, "optimizer.lr=2e-3")
    assert not project.events("warning")
    rates = [(1, 1e-3), (2, 1e-3), (3, 2e-3), (4, 2e-3)]
    events = EventAccumulator(str(project.folder.path / "tensorboard")).Reload().Scalars("lr")
    assert [(event.step, round(event.value, 6)) for event in events] == rates
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((project.path / "mlruns").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("grpoflow").experiment_id])
    history = sorted(client.get_metric_history(run.info.run_id, "lr"), key=lambda metric: metric.timestamp)
    assert (sorted({metric.step: metric.value for metric in history}.items()), run.info.status) == (rates, "FINISHED")
    files = list(project.folder.logs.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert all(b"reward/mean" in file.read_bytes() for file in files)


def test_a_run_that_was_deleted_in_mlflow_gets_a_new_one_with_all_its_steps(project, inline, monkeypatch):
    require_module("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    project.flow("steps=2", "publish.enabled=false")
    recipe = load_recipe(str(project.recipe), [f"track.mlflow.uri={project.path}/mlruns"])
    client, follower = MlflowClient((project.path / "mlruns").as_uri()), Follower("mlflow", project.folder, recipe)
    follower.catch_up()
    experiments = [client.get_experiment_by_name("grpoflow").experiment_id]
    client.delete_run(client.search_runs(experiments)[0].info.run_id)
    project.flow("steps=3", "publish.enabled=false")
    with pytest.raises(Exception, match="active"):
        follower.catch_up()
    follower.catch_up()
    follower.close(following._ending(Paused()))
    (run,) = client.search_runs(experiments)
    steps = sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "lr"))
    assert (steps, run.info.status) == ([1, 2, 3], "SCHEDULED")


def test_a_finished_run_that_is_stored_with_a_relative_database_sends_its_metrics_there(project, inline):
    require_module("mlflow")
    project.flow("steps=1")
    track = {"mlflow": {"uri": "sqlite:///mlflow.db"}}
    record = json.loads(project.folder.record_file.read_text())
    record["recipe"]["track"] = track
    project.folder.record_file.write_text(json.dumps(record))
    project.recipe.write_text(f"{project.recipe.read_text()}track: {json.dumps(track)}\n")
    project.flow("steps=1")
    assert not project.events("warning")
    with closing(sqlite3.connect(project.path / "mlflow.db")) as database:
        assert database.execute("SELECT step FROM metrics WHERE key = 'reward.mean'").fetchall() == [(1,)]
        ((artifacts,),) = database.execute("SELECT artifact_uri FROM runs")
    assert artifacts.startswith(str(project.path))


def test_a_tracker_that_hangs_or_refuses_does_not_stop_the_run(project, inline, monkeypatch):
    require_module("wandb")
    monkeypatch.setattr(following, "FINISH_SECONDS", 5)
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("HOME", str(project.path))
        project.flow(
            f"track={{wandb: {{project: tests}}, mlflow: {{uri: 'http://127.0.0.1:{silent.getsockname()[1]}'}}}}"
        )
    assert project.folder.require_record().state == "completed"
    messages = " ".join(event["message"] for event in project.events("warning"))
    assert all(f"`track.{name}` has not got all the metrics" in messages for name in ("wandb", "mlflow"))


def test_wandb_follows_the_setting_in_the_projects_folder_and_a_copy_is_another_run(project, inline, monkeypatch):
    require_module("wandb")
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("HOME", str(project.path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setattr(following, "FINISH_SECONDS", 30)
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        subprocess.run([sys.executable, "-m", "wandb", "offline"], check=True)
        settings = "track.wandb.project=tests", "data.eval=null"
        project.flow(*settings, "steps=1")
        shutil.copytree(project.folder.path, project.path / "copy", symlinks=True)
        project.flow(*settings, "steps=2", output="copy")
    assert not project.events("warning")
    assert len({file.name for file in project.path.glob("*/logs/wandb/offline-run-*/*.wandb")}) == 2
