"""Plants a marker in every setting that can hold a secret, and searches every output for it."""

import json
import re
import socket
import stat

import httpx
import pytest

from flows.commands.status import failed_worker_lines
from gpu.cluster import reservation
from gpu.cluster.client import WorkerLost
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput, RetriesSpent
from tasks.trackers import following
from tests.support.needs import require_module

pytestmark = pytest.mark.slow

MARKER = "m4rker"
CODE = """
import pathlib

def letters(completion, key, nested, n):
    assert key.startswith("m4rk" "er")
    if pathlib.Path("{broken}").exists() and n < 100:
        raise ValueError(f"the service refuses {{key}} and {{nested}}")
    return len(completion)

class Game:
    def __init__(self, key):
        self.key = key
        assert key.startswith("m4rk" "er")
    def reset(self):
        return "Go."
    def step(self, action):
        return "", 0.0, True
"""


def planted(project, port, value):
    """`value` gives the text for a secret of a name."""
    file = project.path / "rewards.py"
    arguments = {"key": value("reward"), "nested": {"headers": [f"Bearer {value('header')}"]}}
    return [
        f"rewards={json.dumps([{'name': f'{file}:letters', 'args': arguments}])}",
        f"environment={json.dumps({'name': f'{file}:Game', 'args': {'key': value('game')}})}",
        f"cluster.env.API_KEY={value('variable')}",
        f"track.mlflow.uri=http://user:{value('password')}@127.0.0.1:{port}",
        "rollout={prompts: 1, group: 2, max_new_tokens: 4}",
        "steps=1",
    ]


def recorded_by_prefect(server):
    name, _, password = server["PREFECT_API_AUTH_STRING"].partition(":")
    with httpx.Client(base_url=server["PREFECT_API_URL"], auth=(name, password), trust_env=False) as api:
        newest = {"flow_runs": "START_TIME_DESC", "task_runs": "EXPECTED_START_TIME_DESC", "logs": "TIMESTAMP_DESC"}
        queries = {kind: {"sort": order} for kind, order in newest.items()} | {"artifacts": {"sort": "CREATED_DESC"}}
        return "".join(api.post(f"/{kind}/filter", json=body).raise_for_status().text for kind, body in queries.items())


@pytest.mark.parametrize("given", ["in the recipe", "in variables"])
def test_no_output_shows_a_secret(project, inline, grpoflow, prefect_server, monkeypatch, given):
    require_module("mlflow")
    monkeypatch.setattr(following, "FINISH_SECONDS", 1)
    monkeypatch.chdir(project.path)

    def value(name):
        monkeypatch.setenv(f"KEY_{name}", f"{MARKER}-of-{name}")
        return f"{MARKER}-of-{name}" if given == "in the recipe" else f"${{env:KEY_{name}}}"

    project.write_reward(CODE.format(broken=(broken := project.path / "broken")))
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        overrides = planted(project, refusing.getsockname()[1], value)
        shown = grpoflow("check", "recipe.yaml", *overrides)
        broken.touch()
        shown += grpoflow("run", "recipe.yaml", *overrides, status=1)
        assert "the service refuses [hidden]" in shown
        shown += grpoflow("status", "run") + project.folder.report.read_text()
        broken.unlink()
        shown += grpoflow("resume", "run", f"environment.args.key={value('another')}")
    project.flow("steps=1", "data.eval=null", "rewards=[{name: regex, args: {pattern: a}}]", output="other")
    shown += grpoflow("status", "run", "other") + grpoflow("samples", "run")
    recorded = recorded_by_prefect(prefect_server)
    assert recorded.count("cluster.env.API_KEY")
    assert re.findall(f".{{0,80}}{MARKER}", shown + recorded) == []
    files = [file for file in project.path.rglob("*") if file.is_file() and MARKER.encode() in file.read_bytes()]
    private = {file: stat.S_IMODE(file.stat().st_mode) for file in files}
    assert private == ({project.folder.recipe_file: 0o600} if given == "in the recipe" else {})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cluster.env.KEY=${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE, which is not set"),
        ("data.system_prompt=${env:HOME}", "`data.system_prompt` cannot name an environment variable"),
        ("cluster.env.KEY='[hidden]'", r"`cluster\.env\.KEY` is \[hidden\]"),
        ("cluster.env={KEY: ${env:HOME}}", "put quotes around"),
        (f"rewards.0.args.key={MARKER}", "`rewards` should be a valid list"),
        (f"cluster.env=KEY={MARKER}", "`cluster.env` should be a valid dictionary"),
    ],
)
def test_a_secret_that_cannot_be_had_is_refused_by_name(project, inline, override, message):
    with pytest.raises(BadInput, match=message) as refusal:
        project.flow(override)
    assert MARKER not in str(refusal.value)


def test_keys_among_other_settings_are_hidden_too():
    slurm = {"sbatch": [f"--export=ALL,KEY={MARKER}"], "srun": [f"--container-image=docker://me:{MARKER}@host/image"]}
    cluster = json.dumps({"kind": "slurm", "gpus_per_node": 1, "slurm": slurm})
    vllm, uri = f"generator.vllm={{hf_token: {MARKER}, tokenizer_mode: slow}}", f"https://host/?token={MARKER}"
    stored = load_recipe("quickstart", [f"cluster={cluster}", vllm, f"track.mlflow.uri={uri}"]).redacted()
    assert MARKER not in stored.model_dump_json()
    assert stored.generator.vllm["tokenizer_mode"] == "slow"


def test_neither_ray_nor_the_end_of_a_failed_workers_log_shows_a_key(project, inline, monkeypatch):
    setups, cluster = [], reservation.Cluster
    monkeypatch.setattr(reservation, "Cluster", lambda setup, log: setups.append(setup) or cluster(setup, log))

    def print_and_die(name):
        (project.folder.logs / f"{name}.log").write_text(f"the key is {MARKER}-printed")
        raise WorkerLost(name, "has died.")

    inline.before("train", print_and_die)
    with pytest.raises(RetriesSpent):
        project.flow(f"cluster.env={{LANGCHAIN_API_KEY: {MARKER}-printed, LD_PRELOAD: ''}}", "recovery.retries=0")
    assert setups[0].runtime_env == {"env_vars": {"LD_PRELOAD": ""}}
    assert failed_worker_lines(project.folder)[-1] == "  the key is [hidden]"


def test_the_embedded_server_has_a_password(prefect_server):
    url = f"{prefect_server['PREFECT_API_URL']}/deployments/filter"
    assert httpx.post(url, trust_env=False).status_code == 401
