"""The deployments on a real server and worker, and the UI in a real browser."""

import os
import re
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from playwright.sync_api import expect

from checkpoints.run_folder import RunFolder
from tests.flows.test_resume import interrupt
from tests.support.browser import browser_page
from tests.support.deployed import up
from tests.support.project import REWARD, Project, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.ray]

LONG_TEXT = "and so on " * 50 + "W_" * 100 + " to the end"
FAILS_AT_STEP_3 = """
import json, pathlib

def letters(completion, **row):
    if json.loads(next(pathlib.Path().glob("runs/*/run.json")).read_text())["step"] == 2 and row["n"] < 100:
        return len(completion) / row["weight"]
    return sum(c.isalpha() for c in completion) / 8
"""
HOLDS_AT_STEP_3 = """
import json, pathlib, time

def letters(completion, n):
    while n < 100 and json.loads(pathlib.Path("held/run.json").read_text())["step"] == 2:
        pathlib.Path("holding").touch()
        time.sleep(0.1)
    return len(completion)
"""


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, tiny):
    project = Project(tmp_path_factory.mktemp("deployed"), tiny())
    project.recipe.write_text(project.recipe.read_text().replace("output: run\n", ""))
    project.add_modules_named_like_ours()
    with up(project) as running:
        yield running


@pytest.fixture
def page(deployed):
    with logged_in(deployed) as opened:
        yield opened


@contextmanager
def logged_in(deployed):
    with browser_page() as opened:
        opened.goto(deployed.url)
        opened.locator("input[type=password]").fill(deployed.password)
        opened.get_by_role("button", name="Login").click()
        expect(opened.locator("input[type=password]")).to_have_count(0)
        yield opened


def task_names(deployed, run_id):
    """Once the server has recorded the run's last task."""
    wait_for(lambda: any(task["name"] == "publish" for task in deployed.of_run("task_runs", run_id)), pause=0.5)
    return [task["name"] for task in deployed.of_run("task_runs", run_id)]


def open_tab(deployed, page, run_id, name):
    page.goto(f"{deployed.url}/runs/flow-run/{run_id}")
    page.get_by_role("tablist").get_by_text(name, exact=True).click()
    return page.get_by_role("tabpanel", name=name)


def click_retry(deployed, page, run_id):
    page.goto(f"{deployed.url}/runs/flow-run/{run_id}")
    page.get_by_role("button", name="Retry").click()
    page.locator(".p-modal").get_by_role("button", name="Retry").click()
    wait_for(lambda: deployed.state(run_id)["type"] not in ("FAILED", "CRASHED", "CANCELLED"))


def test_the_scheduler_queues_the_coming_nights(deployed):
    half_a_day_away = (time.gmtime().tm_hour + 12) % 24
    nightly = deployed.schedule_nights(active=True, schedule={"cron": f"0 {half_a_day_away} * * *"})
    runs = wait_for(lambda: deployed.runs_of(nightly), 60, pause=0.5)
    deployed.schedule_nights(active=False)
    assert {(run["auto_scheduled"], run["state_type"]) for run in runs} == {(True, "SCHEDULED")}


def test_a_failed_reward_is_shown_in_the_ui_and_retry_completes_the_run(deployed, page):
    project, markup = deployed.project, "![x](/fetched) <img src=/fetched> **bold** &amp;"
    project.write_reward(FAILS_AT_STEP_3)
    project.write_rows("train.jsonl", [{"prompt": f"{markup} {n} {LONG_TEXT}", "n": n} for n in range(5)])
    run_id = deployed.run("grpo/train", recipe="recipe.yaml")
    assert "`score` at step 3 failed" in deployed.ended(run_id)["message"]

    folder = RunFolder(project.path / "runs" / f"recipe-{run_id[-12:]}")
    sampled_in = folder.rollouts.read(3).stamp.seconds["generate"]

    def failed_tasks():
        return [task for task in deployed.of_run("task_runs", run_id) if task["state_type"] == "FAILED"]

    (failed,) = wait_for(failed_tasks, pause=0.5)
    page.goto(f"{deployed.url}/runs/task-run/{failed['id']}")
    for shown in ("score step 3", "Failed", re.compile(r"train\.jsonl, row \d"), 'len(completion) / row["weight"]'):
        expect(page.locator("body")).to_contain_text(shown)
    if screenshot := os.environ.get("SCREENSHOT"):
        open_tab(deployed, page, run_id, "Task Runs")
        page.wait_for_timeout(6000)
        page.screenshot(path=screenshot)

    project.write_reward(REWARD)
    click_retry(deployed, page, run_id)
    assert deployed.ended(run_id)["type"] == "COMPLETED"
    assert list(folder.path.parent.iterdir()) == [folder.path]
    assert [line["step"] for line in folder.metrics.read()] == [0, 1, 2, 3, 4]
    # The entry is the one from before the click: nothing generated it again.
    assert folder.rollouts.read(3).stamp.seconds["generate"] == sampled_in
    assert task_names(deployed, run_id).count("generate step 2") == 1

    log = open_tab(deployed, page, run_id, "Logs")
    expect(log).to_contain_text("Step 2 of 4: reward")
    between_steps = re.search(r"(?s)Step 1 of 4.*?Step 2 of 4", log.inner_text())[0]
    assert "Finished in state" not in between_steps

    artifacts = [artifact for artifact in deployed.of_run("artifacts", run_id) if artifact["type"]]
    shown = {artifact["description"].split()[0]: artifact for artifact in artifacts}
    assert sorted(artifact["type"] for artifact in artifacts) == ["image", "markdown", "markdown", "progress"]
    assert shown["Step"]["data"] == 100
    page.goto(f"{deployed.url}/artifacts/artifact/{shown['The']['id']}")
    expect(page.locator("body")).to_contain_text(f"Step 4: {folder.model}")
    page.goto(f"{deployed.url}/artifacts/artifact/{shown['Samples']['id']}")
    prompt = page.locator("blockquote", has_text=markup).first
    expect(prompt).to_contain_text(LONG_TEXT)
    assert page.locator("blockquote img, blockquote strong").count() == 0
    assert prompt.evaluate("text => text.scrollWidth <= text.clientWidth && text.clientWidth < innerWidth")
    page.goto(f"{deployed.url}/artifacts/artifact/{next(a['id'] for a in artifacts if a['type'] == 'image')}")
    expect(page.locator('img[src^="data:image/svg"]').first).to_have_js_property("naturalWidth", 640)


@pytest.mark.long
def test_a_failed_publication_is_retried_without_a_cluster_and_the_publish_deployment_works(deployed, page):
    project, blocker = deployed.project, deployed.project.path / "out" / "theirs.txt"
    # The destination is free when the run checks it, and taken by the time that it publishes.
    project.write_reward(
        f"import os\n{REWARD}".replace(
            "    return", f"    os.makedirs('out', exist_ok=True); open('{blocker}', 'w').close()\n    return"
        )
    )
    run_id = deployed.run("grpo/train", recipe="recipe.yaml", overrides=["output=sent", "publish.to=out", "steps=1"])
    assert re.search(r"`publish` failed: .*theirs\.txt", deployed.ended(run_id)["message"])
    blocker.unlink()
    click_retry(deployed, page, run_id)
    assert deployed.ended(run_id)["type"] == "COMPLETED"
    assert task_names(deployed, run_id).count("reserve") == 1
    assert len(list((project.path / "sent" / "logs").glob("trainer-*"))) == 1

    run_id = deployed.run("publish/checkpoint", path="sent", to="copy/model", checkpoint=1)
    assert deployed.ended(run_id)["type"] == "COMPLETED"
    assert (
        project.weights("copy") == project.weights("sent") == (project.path / "out" / "model.safetensors").read_bytes()
    )


@pytest.mark.long
def test_the_publish_deployment_names_an_older_step_links_to_the_hub_and_refuses_in_one_message(project, inline, hub):
    interrupt(project, inline, "train", 4)
    project.env |= hub.env
    with up(project) as deployed, logged_in(deployed) as page:
        run_id = deployed.run("publish/checkpoint", path="run", to="hf://team/my_model")
        assert deployed.ended(run_id)["type"] == "COMPLETED"
        (artifact,) = (one for one in deployed.of_run("artifacts", run_id) if one["type"])
        page.goto(f"{deployed.url}/artifacts/artifact/{artifact['id']}")
        link = page.get_by_role("link", name="hf://team/my_model")
        expect(link).to_have_attribute("href", f"{hub.url}/team/my_model")
        expect(page.locator("body")).to_contain_text("has reached step 3, but its newest checkpoint is of step 2.")

        run_id = deployed.run("publish/checkpoint", path="run", to=".")
        assert deployed.ended(run_id)["type"] == "FAILED"
        log = open_tab(deployed, page, run_id, "Logs")
        expect(log).to_contain_text("choose another folder")
        expect(log).to_contain_text("exited")
        assert "Traceback" not in log.inner_text()


@pytest.mark.long
def test_cancel_releases_everything_and_a_vanished_run_turns_crashed(deployed, page):
    project, folder = deployed.project, RunFolder(deployed.project.path / "held")
    project.write_reward(HOLDS_AT_STEP_3)

    def start():
        (project.path / "holding").unlink(missing_ok=True)
        run_id = deployed.run("grpo/train", recipe="recipe.yaml", overrides=["output=held"])
        wait_for((project.path / "holding").exists)
        return run_id

    def running(name):
        return [process for process in project.processes() if name in " ".join(process.info["cmdline"] or ())]

    run_id = start()
    deployed.set_state(run_id, "CANCELLING", "Cancelling")
    assert deployed.ended(run_id)["type"] == "CANCELLED"
    wait_for(lambda: not running("ray::") and folder.require_record().state == "cancelled", 30)
    expect(open_tab(deployed, page, run_id, "Artifacts")).to_contain_text("Step 2 of 4, cancelled in score at step 3")

    run_id = start()
    (flow,) = running("prefect.engine")
    # As if their machine were gone: the flow dies, and the worker cannot report it.
    worker = flow.parent()
    worker.suspend()
    try:
        flow.kill()
        wait_for(lambda: not running("ray::"), 20)
        state = deployed.ended(run_id)
    finally:
        worker.resume()
    assert (state["type"], "No heartbeat" in state["message"]) == ("CRASHED", True)


@pytest.mark.long
def test_a_failed_case_is_red_and_retry_shows_the_nights_artifacts_once(deployed, page):
    (deployed.project.path / "suite.yaml").write_text("cases: [{name: typo, recipe: recipe.yaml, overrides: [step=2]}]")
    run_id = deployed.run("nightly/repro", suite="suite.yaml")
    assert deployed.ended(run_id)["type"] == "FAILED"
    deployed.retry(deployed.api.get(f"/flow_runs/{run_id}").json())
    assert deployed.ended(run_id)["type"] == "FAILED"
    assert deployed.api.get(f"/flow_runs/{run_id}").json()["run_count"] == 2
    expect(open_tab(deployed, page, run_id, "Task Runs").locator(".state-badge.state--failed")).to_have_count(2)
    expect(open_tab(deployed, page, run_id, "Artifacts").get_by_text("Verdicts of")).to_have_count(1)


def test_the_server_has_a_password_that_only_its_owner_can_read(deployed):
    assert httpx.post(f"{deployed.url}/api/deployments/filter", trust_env=False).status_code == 401
    files = [file for file in (deployed.project.path / ".prefect").glob("*") if file.is_file()]
    holding = {
        file.name: file.stat().st_mode & 0o777 for file in files if deployed.password.encode() in file.read_bytes()
    }
    assert holding == {"grpoflow-password": 0o600, "profiles.toml": 0o600}
    assert deployed.password not in deployed.project.output


@pytest.mark.long
def test_starting_again_starts_no_night_that_was_paused_or_missed(project):
    def nightly():
        return deployed.api.get("/deployments/name/nightly/repro").json()

    (project.path / "suite.yaml").write_text("cases: [{name: one, recipe: recipe.yaml}]")
    with up(project) as deployed:
        assert not nightly()["schedules"][0]["active"]
    assert deployed.password not in (project.path / ".prefect" / "profiles.toml").read_text()
    with up(project, "--suite", "suite.yaml") as deployed:
        assert nightly()["schedules"][0]["active"]
        due = datetime.now(UTC) + timedelta(seconds=30)
        deployed.schedule_nights(schedule={"cron": f"{due.minute} {due.hour} * * * {due.second}"})
        wait_for(
            lambda: any(f"{due:%H:%M:%S}" in r["expected_start_time"] for r in deployed.runs_of(nightly())), 20, 0.5
        )
    time.sleep(max((due - datetime.now(UTC)).total_seconds(), 0) + 1)
    project.env["PREFECT_SERVER_API_AUTH_STRING"] = "me:chosen"
    with up(project) as deployed:
        assert deployed.password == "me:chosen"
        time.sleep(6)  # The worker has asked for work by now.
        assert not [run for run in deployed.runs_of(nightly()) if run["state_type"] not in ("SCHEDULED", "CANCELLED")]
        (schedule,) = nightly()["schedules"]
        assert (schedule["active"], nightly()["parameters"]) == (True, {"suite": "suite.yaml"})
        deployed.schedule_nights(active=False)
    with up(project, "--suite", "suite.yaml") as deployed:
        assert [(s["active"], s["schedule"]) for s in nightly()["schedules"]] == [(False, schedule["schedule"])]
    assert not (project.path / "nightly").exists()


@pytest.mark.long
def test_the_eval_deployment_judges_a_model_and_shows_its_table(deployed):
    deployed.project.write_reward(REWARD)
    run_id = deployed.run("grpo/eval", recipe="recipe.yaml", overrides=["evaluate={samples: 2, temperature: 1}"])
    assert deployed.ended(run_id)["type"] == "COMPLETED"
    folder = RunFolder(deployed.project.path / "runs" / f"recipe-eval-{run_id[-12:]}")
    assert [line["step"] for line in folder.metrics.read()] == [0] and len(folder.evaluations.entry(0).groups) == 3
    assert "Evaluation of step 0" in [artifact["description"] for artifact in deployed.of_run("artifacts", run_id)]
