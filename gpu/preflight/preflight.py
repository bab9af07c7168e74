"""Everything that can be refused before a worker is reserved. It changes nothing in the run folder."""

import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from checkpoints.inputs import Inputs, Survey, read_inputs
from checkpoints.publishing.destinations import destination
from checkpoints.publishing.ownership import Claim
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.space import require_space
from gpu.cluster import slurm
from gpu.cluster.shipping import ship_packages
from gpu.preflight.conflicts import refuse_conflicts
from gpu.processes.variables import child_environment, large_python_module
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import mlflow_path
from grpo.config.redaction import resolved, scrubbed
from grpo.errors import BadInput, PermanentError

_PROBE_SECONDS = 1800
_MLFLOW_PLUGINS = "mlflow.tracking_store"
_LATEST: dict[str, Survey] = {}


def preflight(recipe: Recipe, workdir: Path, *, is_rehearsal: bool = False) -> tuple[Inputs, RunRecord | None]:
    """Returns the inputs, and the record of the run that the recipe's folder already holds."""
    folder = RunFolder(Path(recipe.output))
    folder.require_usable()
    earlier = folder.read_record()
    inputs = read_inputs(recipe, workdir, earlier, is_rehearsal=is_rehearsal)
    refuse_conflicts(inputs, folder, earlier)
    has_finished = earlier is not None and earlier.state == "completed" and earlier.step == recipe.steps
    if not has_finished:
        _require_trackers(recipe)
        if recipe.steps not in folder.checkpoints.steps():
            require_space(survey(inputs).plan, inputs.model, folder, is_rehearsal=is_rehearsal)
            # `check` is also of use on a machine that is not part of the cluster.
            if recipe.cluster.kind == "slurm" and (slurm.is_installed() or not is_rehearsal):
                slurm.require_accepted(survey(inputs).plan)
        if recipe.steps:
            _require_destinations(recipe, folder, earlier)
    return inputs, earlier


def survey(inputs: Inputs) -> Survey:
    """Runs `gpu.preflight.probe`, which keeps torch, CUDA, vLLM and the user's code out of this process."""
    # The command line asks before it starts the flow, and then the flow does.
    key = repr((inputs.recipe, inputs.workdir, inputs.model, inputs.teacher, inputs.fingerprints, inputs.is_rehearsal))
    if key not in _LATEST:
        found = _probe(inputs)
        _LATEST.clear()
        _LATEST[key] = found
    return _LATEST[key]


def _probe(inputs: Inputs) -> Survey:
    with tempfile.TemporaryDirectory(prefix="grpoflow-probe-") as scratch:
        request, answer, log = (Path(scratch, name) for name in ("request", "answer", "log"))
        request.write_bytes(pickle.dumps(inputs))
        with log.open("wb") as output:
            interpreter, env = _interpreter(inputs.recipe, Path(scratch))
            command = [*large_python_module("gpu.preflight.probe", interpreter), str(request), str(answer)]
            subprocess.run(
                command,
                env=env,
                cwd=inputs.workdir,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=_PROBE_SECONDS,
            )
        if not answer.exists():
            raise PermanentError(
                "Examining the model and the rewards crashed:\n"
                + scrubbed(log.read_text(errors="replace"), inputs.recipe.secrets)[-3000:]
            )
        result: Survey | PermanentError = pickle.loads(answer.read_bytes())
    if isinstance(result, PermanentError):
        raise result
    return result


def _interpreter(recipe: Recipe, scratch: Path) -> tuple[str, dict[str, str]]:
    """The workers' Python where this machine has it, and its environment."""
    theirs, env = recipe.cluster.py_executable, child_environment() | recipe.cluster.variables
    if theirs and os.access(theirs, os.X_OK):
        paths = [str(ship_packages(scratch / "code")), env.get("PYTHONPATH")]
        return theirs, env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if theirs and recipe.cluster.is_local:
        raise BadInput(f"`cluster.py_executable`: {theirs} is no program.")
    return sys.executable, env


def _require_trackers(recipe: Recipe) -> None:
    for name in set(recipe.track.chosen) - {"tensorboard"}:
        if importlib.util.find_spec(name) is None:
            raise BadInput(f"`track.{name}` needs {name}, which is not installed. Install grpoflow[{name}].")
    if recipe.track.mlflow:
        _require_mlflow_store(resolved(recipe.track.mlflow.uri))


def _require_mlflow_store(uri: str) -> None:
    """The messages do not quote the URI, which may hold a password."""
    scheme = uri.partition(":")[0].lower() if re.match(r"[\w+.-]+:", uri) else None
    if place := mlflow_path(uri):
        existing = next(path for path in (Path(place), *Path(place).parents) if os.path.exists(path))  # noqa: PTH110
        is_database = uri.startswith("sqlite") and existing == Path(place)
        if existing.is_dir() == is_database or not os.access(existing, os.W_OK):
            kind = "database file" if is_database else "folder"
            raise BadInput(f"`track.mlflow.uri`: {existing} is not a {kind} that can be written to.")
    elif scheme and scheme.startswith("sqlite"):
        raise BadInput("`track.mlflow.uri` names no file, so the metrics would be lost. Write sqlite:///mlflow.db.")
    elif scheme and scheme.startswith(("postgresql", "mysql", "mssql")):
        import sqlalchemy

        try:
            sqlalchemy.make_url(uri).get_dialect().import_dbapi()
        except ImportError as error:
            raise BadInput(f"`track.mlflow.uri` needs the database driver {error.name}. Install it.") from None
        except (sqlalchemy.exc.ArgumentError, ValueError):
            raise BadInput("`track.mlflow.uri` is no database URL that SQLAlchemy can use.") from None
    elif scheme not in (None, "http", "https", "databricks", *metadata.entry_points(group=_MLFLOW_PLUGINS).names):
        raise BadInput(
            "`track.mlflow.uri` is nothing that MLflow can log to. "
            "Give a server as http://HOST:PORT, a database such as sqlite:///mlflow.db, or a folder."
        )


def _require_destinations(recipe: Recipe, folder: RunFolder, earlier: RunRecord | None) -> None:
    to = recipe.publish.to
    if to and (folder.path.is_relative_to(to) or Path(to).is_relative_to(folder.path)):
        raise BadInput(f"`publish.to` overlaps with the run folder, which gets the model anyway, in {folder.model}.")
    private, replaces = recipe.publish.private, recipe.publish.replace
    if recipe.publish.enabled:
        destination(str(folder.model), Claim(owner="", replaces=True), private=private).require_ready()
    if to and earlier:
        folder.require_not_the_originals(earlier, to, replaces=replaces)
    if to:
        claim = Claim.of_run(earlier, to, replaces=replaces) if earlier else Claim(owner="", replaces=replaces)
        destination(to, claim, private=private).require_ready()
