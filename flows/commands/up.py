import os
import shlex
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.responses import DeploymentResponse
from prefect.settings import get_current_settings

from flows.deploying import POOL, deploy
from flows.deployment_context import WORKDIR_VARIABLE
from flows.password import lasting_password, lent_to_the_profile
from flows.prefect_server import PrefectServer
from flows.terminal import say
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import child_environment, python_module, without_proxy
from grpo.config.suite import SuiteFile
from grpo.errors import PermanentError

_GRACE_SECONDS = 15


def main(port: int, suite: str | None = None) -> None:
    if suite:
        SuiteFile(suite, Path.cwd())
    home = Path(get_current_settings().home).resolve()
    # Its database holds what runs were started with, and what they have logged.
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    log, (password, password_file) = home / "grpoflow-up.log", lasting_password(home)
    env = child_environment() | {"PREFECT_HOME": str(home), WORKDIR_VARIABLE: str(Path.cwd())}
    os.environ.update(without_proxy(env))
    env |= without_proxy(env)
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        # Prefect would unpack its UI into its own installation, which may be read-only.
        static = {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "grpoflow-ui")}
        server = PrefectServer(static | env, log, password, port=port, grace_seconds=_GRACE_SECONDS)
        stack.callback(server.process.close)
        say(f"Starting Prefect. Its output goes to {log}.")
        server.wait_until_ready()
        env |= {"PREFECT_API_URL": server.api_url, "PREFECT_API_AUTH_STRING": password}
        with SyncPrefectClient(server.api_url, auth_string=password) as client:
            nightly = deploy(client, env, home, suite)
        worker = Supervised(
            [*python_module("flows"), "worker", "--pool", POOL],
            env={"PREFECT_WORKER_QUERY_SECONDS": "2"} | env,
            log=log,
            scratch=Path(tempfile.mkdtemp(prefix="grpoflow-worker-")),
            grace_seconds=_GRACE_SECONDS,
        )
        stack.callback(worker.close)
        is_lent = stack.enter_context(lent_to_the_profile(password, server.api_url))
        reading = f"$(cat {shlex.quote(str(password_file))})" if password_file else "$PREFECT_SERVER_API_AUTH_STRING"
        say(
            f"The UI is at {server.url}. Its password is in {password_file or 'PREFECT_SERVER_API_AUTH_STRING'}.",
            f"Paths in recipes and parameters start at {Path.cwd()}. In another shell:",
            f"  export PREFECT_API_URL={server.api_url}",
            *([] if is_lent else [f'  export PREFECT_API_AUTH_STRING="{reading}"']),
            "  prefect deployment run grpo/train -p recipe=quickstart",
            _nights(nightly, is_asked_for=bool(suite)),
            "Ctrl-C stops the server, the worker and their runs.",
        )
        while server.process.is_running() and worker.is_running():
            time.sleep(0.5)
        raise PermanentError(f"The Prefect {'server' if worker.is_running() else 'worker'} has stopped. See {log}.")


def _nights(nightly: DeploymentResponse, *, is_asked_for: bool) -> str:
    if not nightly.paused and any(schedule.active for schedule in nightly.schedules):
        return (
            f"The suite {nightly.parameters.get('suite')} runs on the schedule of nightly/repro. The UI can pause it."
        )
    how = "It was paused, and only the UI switches it on again" if is_asked_for else "--suite or the UI switches it on"
    return f"The schedule of nightly/repro is off. {how}."
