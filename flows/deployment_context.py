"""Where a flow run's relative paths lead. A Prefect worker starts each flow run in a temporary folder."""

import os
from pathlib import Path

import psutil
from prefect.context import FlowRunContext

from grpo.errors import BadInput

WORKDIR_VARIABLE = "GRPOFLOW_WORKDIR"


def working_folder() -> Path:
    """For a deployment's run, this is the folder that its worker was started in, unless the variable names another."""
    if _deployment_run_id() is None:
        return Path.cwd()
    if named := os.environ.get(WORKDIR_VARIABLE):
        if not (Path(named).is_absolute() and Path(named).is_dir()):
            raise BadInput(f"{WORKDIR_VARIABLE} must be the absolute path of a folder, and is {named}.")
        return Path(named)
    worker = psutil.Process().parent()
    return Path(worker.cwd()) if worker else Path.cwd()


def output_suffix() -> str:
    """Gives each run of a deployment a folder of its own. A retry keeps the id, and so finds the folder again."""
    run_id = _deployment_run_id()
    # The end, because ids that were made at about the same time begin alike.
    return f"-{run_id[-12:]}" if run_id else ""


def _deployment_run_id() -> str | None:
    context = FlowRunContext.get()
    flow_run = context.flow_run if context else None
    return str(flow_run.id) if flow_run and flow_run.deployment_id else None
