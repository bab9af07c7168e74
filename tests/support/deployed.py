"""`grpoflow up` as a user has it: a real server, its UI and a worker."""

import json
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from prefect.client.base import PrefectHttpxSyncClient

from gpu.processes.variables import python_module
from tests.support.project import wait_for


class Deployed:
    def __init__(self, project, url):
        self.project, self.url = project, url
        chosen = project.env.get("PREFECT_SERVER_API_AUTH_STRING")
        self.password = chosen or (project.path / ".prefect" / "grpoflow-password").read_text().strip()
        login = tuple(self.password.split(":"))
        # On SQLite, a change that meets another writer gets a 503 at once. Prefect's client then asks again.
        self.api = PrefectHttpxSyncClient(base_url=f"{url}/api", auth=login, trust_env=False, timeout=60)

    def prefect(self, *arguments):
        installed = self.project.program
        command = [*([Path(installed).with_name("prefect")] if installed else python_module("prefect")), *arguments]
        env = self.project.env | {"PREFECT_API_URL": f"{self.url}/api", "COLUMNS": "200"}
        return subprocess.run(
            command, cwd=self.project.path, env=env, capture_output=True, text=True, check=True
        ).stdout

    def run(self, deployment, **parameters):
        pairs = [part for name, value in parameters.items() for part in ("-p", f"{name}={json.dumps(value)}")]
        return re.search(r"UUID: (\S+)", self.prefect("deployment", "run", deployment, *pairs))[1]

    def state(self, run_id):
        return self.api.get(f"/flow_runs/{run_id}").json()["state"]

    def ended(self, run_id, seconds=300):
        def final():
            state = self.state(run_id)
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return wait_for(final, seconds, pause=0.5)

    def set_state(self, run_id, kind, name):
        self.api.post(f"/flow_runs/{run_id}/set_state", json={"state": {"type": kind, "name": name}})

    def retry(self, run):
        """Once its first process is gone. Prefect would take that one's late exit status for a crash of the retry."""
        log = self.project.path / ".prefect" / "grpoflow-up.log"
        wait_for(lambda: f"Process for flow run '{run['name']}' exited" in log.read_text(), 60, pause=0.5)
        time.sleep(2)  # The worker reports it just after that line.
        self.set_state(run["id"], "SCHEDULED", "AwaitingRetry")

    def schedule_nights(self, **changes):
        """Returns the deployment as it was."""
        nightly = self.api.get("/deployments/name/nightly/repro").json()
        (schedule,) = nightly["schedules"]
        self.api.patch(f"/deployments/{nightly['id']}/schedules/{schedule['id']}", json=changes)
        return nightly

    def runs_of(self, deployment):
        return self.api.post("/flow_runs/filter", json={"deployments": {"id": {"any_": [deployment["id"]]}}}).json()

    def of_run(self, what, run_id):
        return self.api.post(f"/{what}/filter", json={"flow_runs": {"id": {"any_": [run_id]}}}).json()


@contextmanager
def up(project, *options):
    project.env["PREFECT_HOME"] = str(project.path / ".prefect")
    project.env["PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS"] = "2"
    process = project.start("up", "--port", "0", *options)
    try:
        wait_for(lambda: "Ctrl-C" in project.output or process.poll() is not None)
        assert process.poll() is None, project.output
        yield Deployed(project, re.search(r"The UI is at (\S+)\.", project.output)[1])
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(90)
        project.require_no_processes()
