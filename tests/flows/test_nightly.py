"""Suites, from the flow in this process and from a real scheduler, and gates that stop a run."""

import json
import threading
import uuid
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import pytest
import transformers
from prefect.blocks.notifications import CustomWebhookNotificationBlock

from checkpoints.nightly.history import History
from flows.cli import main
from flows.nightly import nightly
from gpu.cluster.reservation import Reservation
from grpo.clock import awake
from grpo.errors import BadInput, GateFailed, NeverScheduled, NightFailed
from tasks.notification import load_block, notify
from tests.support.deployed import up
from tests.support.inline_cluster import probe_inline
from tests.support.models import byte_tokenizer
from tests.support.postgres import running_postgres
from tests.support.project import REWARD, wait_for

pytestmark = pytest.mark.slow

SHORT = ["steps=2", "data.eval=null"]


def write_suite(project, *cases, **settings):
    cases = [{"recipe": "recipe.yaml", "overrides": SHORT} | case for case in cases]
    (project.path / "suite.yaml").write_text(json.dumps({"cases": cases, "output": "nights"} | settings))
    return str(project.path / "suite.yaml")


def latest(project):
    night = History(project.path / "nights").nights()[-1]
    return night, {path.parent.name: night.result(path.parent.name) for path in night.path.glob("*/result.json")}


@pytest.fixture
def postgres():
    with running_postgres() as url:
        yield url


@pytest.fixture
def inbox(prefect_server):
    """A notification block's name, and what it has been sent."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name, url = uuid.uuid4().hex, f"http://127.0.0.1:{server.server_port}"
        CustomWebhookNotificationBlock(name="test", url=url, json_data={"text": "{{body}}"}).save(name)
        yield f"custom-webhook/{name}", received
        server.shutdown()


def test_a_failure_says_what_changed_since_when_and_how_to_reproduce_it(project, inline, inbox):
    block, received = inbox
    case = {"name": "steady", "same_weights": True, "gates": [{"metric": "reward/mean", "of": "mean", "max_fall": 0.1}]}
    suite = write_suite(project, case, notify=block)
    nightly(suite)
    inline.kill_worker("train", call=2)
    nightly(suite)
    night, results = latest(project)
    assert "steady: passed, after recovering from 1 fault(s)" in (night.path / "report.txt").read_text()
    kept = {path.name for path in night.run("steady", 1).path.iterdir()}
    assert ("metrics.jsonl" in kept, kept & {"checkpoints", "model"}, received) == (True, set(), [])
    nightly(suite)
    good, failing = latest(project)[0].name, []

    project.write_reward(REWARD.replace("/ 8", "/ 80"))
    write_suite(project, case | {"overrides": [*SHORT, "optimizer.lr=0.002"]}, notify=block)
    for _ in range(2):
        with pytest.raises(NightFailed, match="1 regressed"):
            nightly(suite)
        night, results = latest(project)
        failing.append(night.name)
    result = results["steady"]
    assert (result.last_good, result.failing_since) == (good, failing[0])
    assert ["Good nights had" in result.findings[0], "weights differ" in result.findings[1]] == [True, True]
    assert [change.partition(":")[0] for change in result.changes] == ["recipe optimizer.lr", "content rewards"]
    assert len(received) == 2
    assert "optimizer.lr: 0.001 -> 0.002" in received[1]
    assert result.reproduce == f"cd {project.path} && grpoflow nightly ./suite.yaml --case steady"
    (night.path.with_name(good) / "steady" / "result.json").write_text("{")  # An earlier good night then stands in.
    with pytest.raises(NightFailed, match="weights differ"):
        nightly(suite, case="steady")
    assert (latest(project)[0].name, len(received), night.run("steady", 1).model.exists()) == (night.name, 2, True)

    tomorrow = (datetime.now(UTC) + timedelta(1)).date().isoformat()
    assert "1 passed" in nightly(write_suite(project, case | {"since": tomorrow}))


def test_a_queue_is_not_time_spent_and_no_case_stops_the_rest(project, inline, monkeypatch):
    setup = Reservation._setup

    def queued(reservation):
        if "refused" in reservation._run.plan.recipe.output:
            raise NeverScheduled("No nodes.")
        monkeypatch.setattr("grpo.planning.run_clock.awake", lambda: awake() + 900)
        return setup(reservation)

    monkeypatch.setattr(Reservation, "_setup", queued)
    cases = [{"name": "refused"}, {"name": "mistyped", "overrides": ["step=2"]}, {"name": "late", "minutes": 10}]
    suite = write_suite(project, *cases)
    with pytest.raises(NightFailed, match="1 never scheduled, 1 crashed, 1 passed"):
        nightly(suite)
    assert "Did you mean `steps`?" in latest(project)[1]["mistyped"].findings[0]
    with History(project.path / "nights").locked(), pytest.raises(BadInput, match="still running"):
        nightly(suite)


def test_a_collapsing_run_stops_and_notifies(project, inline, inbox):
    block, received = inbox
    project.write_reward("def letters(completion, step): return len(completion) * (step < 3)")
    gate = "stop_if=[{metric: reward/mean, of: max, steps: [-2, -1], min: 0.5}]"
    with pytest.raises(BadInput, match="has no block custom-webhook/absent"):
        project.flow("notify=custom-webhook/absent")
    with pytest.raises(GateFailed, match=r"at step 4 .* is 0, below the limit of 0\.5"):
        project.flow("steps=9", gate, f"notify={block}")
    with pytest.raises(GateFailed):  # Only its publication is left.
        project.flow(gate)
    assert (project.step(), project.folder.model.exists(), "`stop_if`" in received[0]) == (4, False, True)


def test_a_long_notice_is_cut_to_what_discord_takes(inbox):
    notify(load_block(inbox[0]), "Stopped", "x" * 5000)
    assert 1000 < len(inbox[1][0]) <= 2000


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(1800)
def test_on_postgresql_the_scheduler_starts_a_suite_with_four_verdicts_and_retry_runs_only_three(project, postgres):
    project.env["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = postgres
    learning = ["steps=12", "optimizer.lr=5e-3", "rollout.prompts=4", "checkpoint.every=12", "evaluate.every=12"]
    gates = [{"metric": "reward/mean", "of": "mean", "steps": [-3, -1], "min": 0.45}]
    own_reward = [*SHORT, "rewards=[own.py:letters]"]
    (project.path / "own.py").write_text("def letters(completion): raise ValueError('<b>\\x1b broken')")
    (project.path / "slow.py").write_text("import time\ndef letters(completion): time.sleep(25)")
    write_suite(
        project,
        {"name": "healthy", "overrides": learning, "gates": gates},
        {"name": "no-rate", "overrides": [*learning, "optimizer.lr=0"], "gates": gates},
        {"name": "raises", "overrides": own_reward},
        {"name": "hurried", "overrides": [*SHORT, "rewards=[slow.py:letters]"], "minutes": 0.3},
    )
    with up(project, "--suite", "suite.yaml") as deployed:
        # The sixth field is the second.
        shipped = deployed.schedule_nights(active=True, schedule={"cron": "* * * * * */10"})
        assert shipped["schedules"][0]["schedule"]["cron"] == "0 2 * * *"

        def in_state(kind):
            return next((run for run in deployed.runs_of(shipped) if run["state_type"] == kind), None)

        run = wait_for(lambda: in_state("RUNNING"), 120, pause=1)
        assert run["auto_scheduled"]
        wait_for(lambda: in_state("CANCELLED"), 120, pause=1)  # The next night does not overlap with it.
        deployed.schedule_nights(active=False)
        assert "1 passed, 1 regressed, 1 crashed, 1 out of time" in deployed.ended(run["id"], 600)["message"]
        night, results = latest(project)
        assert "below the limit of 0.45" in results["no-rate"].findings[0]
        assert "`score` at step 1 failed" in results["raises"].findings[0]
        assert results["hurried"].findings[1] == "It got to step 0 of 2."
        kinds = {case.get("name"): case[0].tag for case in ElementTree.parse(night.path / "junit.xml").getroot()}
        assert kinds == {"healthy": "system-out", "no-rate": "failure", "raises": "error", "hurried": "error"}
        assert {"table", "image"} <= {artifact["type"] for artifact in deployed.of_run("artifacts", run["id"])}

        write_suite(
            project,
            *({"name": name, "overrides": learning, "gates": gates} for name in ("healthy", "no-rate")),
            *({"name": name} for name in ("raises", "hurried")),
        )
        deployed.retry(run)
        assert deployed.ended(run["id"], 600)["type"] == "COMPLETED"
        assert [artifact["type"] for artifact in deployed.of_run("artifacts", run["id"])].count("table") == 1
        trained = deployed.run("grpo/train", recipe="recipe.yaml", overrides=SHORT)
        assert deployed.ended(trained)["type"] == "COMPLETED"
        assert deployed.ended(deployed.run("publish/checkpoint", path="run", to="out"))["type"] == "COMPLETED"
        assert "train step 1" in [task["name"] for task in deployed.of_run("task_runs", trained)]
    assert not (project.path / ".prefect" / "prefect.db").exists()
    again, results = latest(project)
    assert again.name == night.name
    assert {name: result.attempt for name, result in results.items()} == dict.fromkeys(kinds, 2) | {"healthy": 1}


def test_the_command_prints_each_verdict_and_runs_again_what_failed(served):
    write_suite(served, {"name": "mistyped", "recipe": "absent.yaml"})
    assert "mistyped: crashed" in served.command("nightly", "suite.yaml", status=1)
    assert "on attempt 2 (before: crashed)" in served.command("nightly", "suite.yaml", "--again", status=1)
    assert "There is no recipe file" in served.command("nightly", "suite.yaml", "--case", "mistyped", status=1)
    assert (len(History(served.path / "nights").nights()), latest(served)[1]["mistyped"].attempt) == (1, 2)
    assert "built-in suites are cpu, gpu" in served.command("nightly", "absent", status=2)


def test_check_plans_the_largest_recipe(project, monkeypatch, capsys):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "moe_intermediate_size": 1536, "num_hidden_layers": 94}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960}
    config = transformers.Qwen3MoeConfig(**shape, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True)
    config.save_pretrained(model := project.path / "model")
    byte_tokenizer().save_pretrained(model)
    probe_inline(monkeypatch)
    monkeypatch.setattr("checkpoints.model_download.download", lambda *_, **__: (model, False))
    monkeypatch.setattr("gpu.cluster.slurm.is_installed", lambda: False)
    monkeypatch.chdir(project.path)
    project.write_rows("sums.jsonl", [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(999)])
    assert main(["check", "qwen3-235b", "data.train=sums.jsonl", "data.eval=sums.jsonl"]) == 0
    shown = capsys.readouterr().out
    for text in ("235 billion", "64 GPU(s) on 16 node(s) in segments of 16", "4 pipeline x 4 data, experts over 16"):
        assert text in shown
