"""Applies the deployments to the server of `grpoflow up`, and leaves the nightly schedule as the user has it."""

import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.states import Cancelled
from prefect.workers.process import ProcessWorker
from ruamel.yaml import YAML

import flows
from gpu.processes.variables import python_module
from grpo.config.recipe_files import dump_recipe
from grpo.errors import PermanentError

POOL = "grpoflow"
_NIGHTLY = "nightly/repro"
_PACKAGE = Path(flows.__file__).parent
# While this file is there, the schedule is off because nobody has asked for it, and not because it was paused.
_NEVER_ON = "grpoflow-nightly-never-on"


def deploy(client: SyncPrefectClient, env: Mapping[str, str], home: Path, suite: str | None) -> DeploymentResponse:
    """Returns the nightly deployment. No worker may be running yet."""
    _prepare(client)
    # A wheel has its copy inside the package, and a checkout has the original at its top.
    file = next(file for file in (_PACKAGE / "prefect.yaml", _PACKAGE.parent / "prefect.yaml") if file.exists())
    shipped = YAML(typ="safe").load(file)
    nightly = next(entry for entry in shipped["deployments"] if entry["name"] == _NIGHTLY.partition("/")[2])
    earlier, never_on = _nightly(client), home / _NEVER_ON
    if earlier:
        nightly |= {"parameters": earlier.parameters, "paused": earlier.paused, "schedules": _schedules_of(earlier)}
    is_unasked = earlier is None or (never_on.exists() and not any(entry.active for entry in earlier.schedules))
    if is_unasked:
        nightly["schedules"] = [entry | {"active": bool(suite)} for entry in nightly["schedules"]]
        never_on.touch()
    if suite:
        nightly["parameters"] |= {"suite": suite}
    _apply(shipped, env)
    if suite or not is_unasked:
        never_on.unlink(missing_ok=True)
    _cancel_missed_runs(client)
    return client.read_deployment_by_name(_NIGHTLY)


def _prepare(client: SyncPrefectClient) -> None:
    template = ProcessWorker.get_default_base_job_template()
    automation = AutomationCore.model_validate(YAML(typ="safe").load(_PACKAGE / "vanished_runs.yaml"))
    with suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=POOL, type="process", base_job_template=template))
    if not client.read_automations_by_name(automation.name):
        client.create_automation(automation)


def _nightly(client: SyncPrefectClient) -> DeploymentResponse | None:
    with suppress(ObjectNotFound):
        return client.read_deployment_by_name(_NIGHTLY)
    return None


def _schedules_of(deployment: DeploymentResponse) -> list[dict[str, Any]]:
    """In the form of prefect.yaml. Prefect wants a slug for all or for none."""
    return [
        entry.schedule.model_dump(mode="json", exclude_none=True)
        | {"active": entry.active, "slug": entry.slug or f"schedule-{at}", "parameters": entry.parameters or {}}
        for at, entry in enumerate(deployment.schedules, 1)
    ]


def _apply(deployments: dict[str, Any], env: Mapping[str, str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prefect.yaml").write_text(dump_recipe(deployments), encoding="utf-8")
        command = [*python_module("prefect"), "--no-prompt", "deploy", "--all"]
        done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise PermanentError(f"`prefect deploy` failed:\n{done.stdout}{done.stderr}")


def _cancel_missed_runs(client: SyncPrefectClient) -> None:
    """Those of a schedule. The worker would start them at once, when the user may need the GPUs."""
    overdue = {"state": {"type": {"any_": ["SCHEDULED"]}}, "next_scheduled_start_time": {"before_": datetime.now(UTC)}}
    ours = WorkPoolFilter.model_validate({"name": {"any_": [POOL]}})
    for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(overdue), work_pool_filter=ours):
        if run.auto_scheduled and not run.run_count:  # A Retry was asked for.
            client.set_flow_run_state(
                run.id, Cancelled(message="Missed, as `grpoflow up` was not running."), force=True
            )
