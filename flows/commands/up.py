import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolCreate
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessWorker
from ruamel.yaml import YAML

import flows
from flows.deployment_context import WORKDIR_VARIABLE
from flows.prefect_server import PrefectServer, without_proxy
from flows.terminal import say
from gpu.environment import child_environment, python_module
from gpu.tether import Tethered
from grpo.errors import LastingFault
from grpo.suite import SuiteFile

_POOL = "grpoflow"
_PACKAGE = Path(flows.__file__).parent
_GRACE_SECONDS = 15


def main(port: int, suite: str | None = None) -> None:
    if suite:
        SuiteFile(suite, Path.cwd())
    home = Path(get_current_settings().home).resolve()
    home.mkdir(parents=True, exist_ok=True)
    log = home / "grpoflow-up.log"
    env = child_environment() | {"PREFECT_HOME": str(home), WORKDIR_VARIABLE: str(Path.cwd())}
    os.environ.update(without_proxy(env))
    env |= without_proxy(env)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # Prefect would unpack its UI into its own installation, which may be read-only.
        static = {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "grpoflow-ui")}
        server = PrefectServer(static | env, log, port=port, grace_seconds=_GRACE_SECONDS)
        stack.callback(server.process.close)
        say(f"Starting Prefect. Its output goes to {log}.")
        server.wait_until_ready()
        env |= {"PREFECT_API_URL": server.api_url}
        _prepare(server.api_url)
        _deploy(env)
        if suite:
            _choose_suite(server.api_url, suite)
        command = [*python_module("prefect"), "worker", "start", "--pool", _POOL]
        scratch = Path(tempfile.mkdtemp(prefix="grpoflow-worker-"))
        worker = Tethered(
            command,
            env={"PREFECT_WORKER_QUERY_SECONDS": "2"} | env,
            log=log,
            scratch=scratch,
            grace_seconds=_GRACE_SECONDS,
        )
        stack.callback(worker.close)
        say(
            f"The UI is at {server.url}. Paths in recipes and parameters start at {Path.cwd()}.",
            "In another shell:",
            f"  export PREFECT_API_URL={server.api_url}",
            "  prefect deployment run grpo/train -p recipe=quickstart",
            f"The suite {suite or 'cpu'} runs each night at 02:00 UTC, unless you pause nightly/repro in the UI.",
            "Ctrl-C stops the server, the worker and their runs.",
        )
        while server.process.is_running() and worker.is_running():
            time.sleep(0.5)
        raise LastingFault(f"The Prefect {'server' if worker.is_running() else 'worker'} has stopped. See {log}.")


def _deploy(env: dict[str, str]) -> None:
    # A wheel has its copy inside the package, and a checkout has the original at its top.
    file = next(file for file in (_PACKAGE / "prefect.yaml", _PACKAGE.parent / "prefect.yaml") if file.exists())
    with tempfile.TemporaryDirectory() as empty:
        command = [*python_module("prefect"), "--no-prompt", "deploy", "--all", "--prefect-file", str(file)]
        done = subprocess.run(command, env=env, cwd=empty, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise LastingFault(f"`prefect deploy` failed:\n{done.stdout}{done.stderr}")


def _choose_suite(api_url: str, suite: str) -> None:
    with SyncPrefectClient(api_url) as client:
        deployment = client.read_deployment_by_name("nightly/repro")
        client.update_deployment(deployment.id, DeploymentUpdate(parameters={"suite": suite}))


def _prepare(api_url: str) -> None:
    template = ProcessWorker.get_default_base_job_template()
    automation = AutomationCore.model_validate(YAML(typ="safe").load(_PACKAGE / "vanished_runs.yaml"))
    with SyncPrefectClient(api_url) as client:
        with suppress(ObjectAlreadyExists):
            client.create_work_pool(WorkPoolCreate(name=_POOL, type="process", base_job_template=template))
        if not client.read_automations_by_name(automation.name):
            client.create_automation(automation)
