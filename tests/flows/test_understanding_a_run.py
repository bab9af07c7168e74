"""What the report, the run's log and its artifacts say of scores, faults, stops and publications."""

import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect import get_client
from prefect.client.schemas.sorting import ArtifactSort

from checkpoints.report.charts import _points
from checkpoints.report.page import write_report
from flows.nightly import nightly
from flows.publication import publish
from grpo.algorithm.rollouts import Score
from grpo.errors import BadInput, NightFailed, RewardFailed
from grpo.rewards.explaining import explained
from tests.flows.test_nightly import write_suite
from tests.flows.test_resume import interrupt
from tests.support.browser import browser_page
from tests.support.project import REWARD, wait_for

pytestmark = pytest.mark.slow

TWO_REWARDS = """
def letters(completion): return {"score": sum(map(str.isalpha, completion)), "spaces": 7}
def silent(completion): return None
"""


def latest_artifacts():
    """Those of the flow run that has shown one last."""
    with get_client(sync_client=True) as client:
        found = client.read_artifacts(sort=ArtifactSort.UPDATED_DESC)
    return [artifact for artifact in found if artifact.flow_run_id == found[0].flow_run_id and artifact.type]


def described(start):
    (found,) = (artifact for artifact in latest_artifacts() if artifact.description.startswith(start))
    return found


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, logger="prefect")
    caplog.set_level(logging.INFO, logger="prefect.flow_runs")
    caplog.set_level(logging.INFO, logger="prefect.task_runs")
    return caplog


@given(st.integers(301, 5000), st.randoms())
def test_a_long_curve_keeps_its_spikes(steps, random):
    up, down = random.sample(range(steps), 2)
    points = _points([{"step": at, "x": {up: 90, down: -90}.get(at, at % 3)} for at in range(steps)], "x").tolist()
    assert [up, 90] in points and [down, -90] in points
    assert len(points) <= 302 and points == sorted(points)


def test_the_report_of_a_long_run_shows_a_spike_of_one_step(project, inline):
    project.flow("steps=1", "data.eval=null", "publish.enabled=false")
    lines = [{"step": step, "reward/mean": 100 if step == 1234 else step % 2} for step in range(1, 3001)]
    write_report(project.folder, project.folder.require_record(), lines)
    with browser_page() as page:
        page.goto(project.folder.report.as_uri())
        chart = page.locator("svg").first
        assert "100" in chart.locator("text").all_text_contents()
        assert chart.locator("polyline").bounding_box()["height"] > 0.6 * chart.bounding_box()["height"]


def test_scores_that_no_longer_add_up_are_not_multiplied_by_the_new_weights():
    score = Score(2.5, {"a": 1, "b": 3})
    assert explained(score, {"a": 1, "b": 0.5}) == ["a 1", "b 3 \N{MULTIPLICATION SIGN} 0.5 = 1.5"]
    assert explained(score, {"a": 1, "b": 2}) == ["a 1", "b 3", "The rewards' weights have changed since."]


def test_a_reader_can_tell_why_a_sample_got_its_reward(project, inline):
    project.write_reward(TWO_REWARDS)
    long_prompt = "word " * 150 + "its end"
    project.write_rows("train.jsonl", [{"prompt": f"{n} {long_prompt}", "answer": "the truth"} for n in range(3)])
    rewards = "rewards=[{name: 'rewards.py:letters', weight: 0.5}, 'rewards.py:silent']"
    project.flow(
        rewards.replace("rewards.py", f"{project.path}/rewards.py"),
        "data.system_prompt=Be brief",
        "steps=1",
        "data.eval=null",
    )
    with browser_page() as page:
        page.goto(project.folder.report.as_uri())
        best, worst = (page.locator(f"div:has(> h3:text-is('{kind}')) > .sample") for kind in ("Best", "Worst"))
        highs, lows = ([float(text) for text in kind.locator("b").all_inner_texts()] for kind in (best, worst))
        text = best.first.inner_text()
    assert min(highs) > max(lows)
    term = f"letters {2 * highs[0]:g} \N{MULTIPLICATION SIGN} 0.5 = {highs[0]:g}"
    for shown in (term, "silent gave no score", "not counted: letters/spaces 7", "Be brief", "the truth"):
        assert shown in text
    for shown in ("silent gave no score", "Be brief", "the truth", long_prompt, "grpoflow view"):
        assert shown in described("Samples").data


def test_a_failed_and_retried_run_has_a_timeline_and_its_log_says_what_was_reused(project, inline, log):
    project.write_reward("def letters(completion, step): return len(completion) / (step != 4)")
    inline.kill_worker("train", call=2)
    with pytest.raises(RewardFailed):
        project.flow("data.eval=null")
    assert described("Step").description == "Step 3 of 4, failed in `score` at step 4"
    project.write_reward(REWARD)
    project.flow("data.eval=null")
    with browser_page() as page:
        page.goto(project.folder.report.as_uri())
        rows = [row.locator("td").all_inner_texts() for row in page.locator("h2:has-text('Timeline') + table tr").all()]
    costs = {kind: bool(cost) for _, kind, cost, _ in rows}
    expected = {"fault in train, step 2": False, "recovered in train, step 2": True, "failed in score, step 4": False}
    assert costs.items() >= (expected | {"resumed, step 3": True, "replayed": True}).items(), rows
    steps = [message.partition(":")[0] for message in log.messages if " of 4: reward " in message]
    assert steps == [f"Step {step} of 4" for step in (1, 2, 3, 4)]
    assert "Step 4 keeps 3 generated group(s), 0 of them scored." in log.messages
    assert "Trained step 3 again, on the rollouts and scores in the journal." in log.messages


def test_a_cancelled_run_says_where_it_stopped_and_its_publication_names_the_older_step(project, inline, log):
    interrupt(project, inline, "train", 4)
    wait_for(lambda: described("Step").description == "Step 3 of 4, cancelled in `train` at step 4", 10)
    publish(str(project.folder.path), str(project.path / "a_b"))
    remark = "The run has reached step 3, but its newest checkpoint is of step 2."
    assert remark in log.messages
    assert described("The").data.replace("\\", "") == f"Step 2: `{project.path}/a_b`\n\n{remark}"

    log.clear()
    with pytest.raises(BadInput, match="choose another folder"):
        publish(str(project.folder.path), str(project.path))
    assert (log.text.count("Traceback"), "choose another folder" in log.text) == (0, True)


def test_a_task_that_was_learned_is_good_news_and_one_that_never_was_is_not(project, inline):
    for output, reward in (("run", "step > 1"), ("never", "0"), ("stuck", "min(step, 2)")):
        project.write_reward(f"def letters(completion, step): return float({reward})")
        project.flow("data.eval=null", "publish.enabled=false", "checkpoint.every=9", output=output)
        warned = "nothing to learn from" in (project.path / output / "events.jsonl").read_text()
        assert warned == (output != "run")
    assert len(project.events("solved")) == 1


def test_a_failed_case_is_a_failed_task(project, inline):
    with pytest.raises(NightFailed):
        nightly(write_suite(project, {"name": "mistyped", "overrides": ["step=2"]}, {"name": "sound"}))
    flow_run = latest_artifacts()[0].flow_run_id

    def states():
        with get_client(sync_client=True) as client:
            tasks = client.request("POST", "/task_runs/filter", json={"flow_runs": {"id": {"any_": [str(flow_run)]}}})
        return {task["name"]: task["state_type"] for task in tasks.json() if task["name"].startswith("case ")}

    wait_for(lambda: states() == {"case mistyped": "FAILED", "case sound": "COMPLETED"}, 30, 0.3)
