"""TensorBoard, Weights & Biases and MLflow. Each imports its library only when it is used."""

import os
import re
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol

from checkpoints.run_folder import RunFolder
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import leaves, mlflow_path
from grpo.config.redaction import resolved

_SHARED_SETTINGS = {"model", "data", "steps", "seed", "rollout", "algorithm", "optimizer", "trainer", "evaluate"}
_LONGEST_PARAMETER = 500
_MLFLOW_STATUS = {"completed": "FINISHED", "paused": "SCHEDULED", "cancelled": "KILLED", "failed": "FAILED"}

Ending = Literal["completed", "paused", "cancelled", "failed"]
Steps = dict[int, dict[str, float]]


class Tracker(Protocol):
    run_id: str
    """Lets a resumed run go on in the same place."""
    sends_at_once: bool
    """If not, what a killed run sent is sent again."""

    def send(self, steps: Steps) -> None: ...

    def close(self, ending: Ending) -> None:
        """Returns once all has arrived."""


class TensorBoard:
    sends_at_once = False

    def __init__(self, folder: RunFolder, recipe: Recipe, run_id: str | None, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        self.run_id = ""
        # TensorBoard then hides what it has of this step and later ones, which the run has gone back on.
        self._writer = SummaryWriter(
            str(folder.path / "tensorboard"), purge_step=first_step, filename_suffix=f".{uuid.uuid4().hex[:8]}"
        )

    def send(self, steps: Steps) -> None:
        for step, values in steps.items():
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, ending: Ending) -> None:
        self._writer.close()


class WeightsAndBiases:
    sends_at_once = False

    def __init__(self, folder: RunFolder, recipe: Recipe, run_id: str | None, first_step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        assert recipe.track.wandb
        self.run_id = run_id or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            **recipe.track.wandb.model_dump(),
            id=self.run_id,
            resume="allow",
            name=folder.path.name,
            dir=folder.logs,
            config=_settings(recipe),
            allow_val_change=True,
            reinit="finish_previous",
        )
        # Its own step can only rise, and a run can go back to a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def send(self, steps: Steps) -> None:
        for step, values in steps.items():
            self._run.log({"step": step, **values})

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=0 if ending in ("completed", "paused") else 1)


class Mlflow:
    sends_at_once = True

    def __init__(self, folder: RunFolder, recipe: Recipe, run_id: str | None, first_step: int) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The follower tries again anyway.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")  # Or it refuses a folder that the recipe names.
        from mlflow import MlflowClient
        from mlflow.entities import Param

        settings = recipe.track.mlflow
        assert settings
        uri = resolved(settings.uri)
        self._client = client = MlflowClient(uri)
        if run_id is None or self._is_deleted(run_id):
            known = client.get_experiment_by_name(settings.experiment)
            # A database would keep the experiment's artifacts in whichever folder the first run was started in.
            database = mlflow_path(uri) if uri.startswith("sqlite") else None
            artifacts = str(Path(database).absolute().with_name("mlruns")) if database else None
            experiment = known.experiment_id if known else client.create_experiment(settings.experiment, artifacts)
            run_id = str(client.create_run(experiment, run_name=folder.path.name).info.run_id)
            parameters = [Param(key, str(value)[:_LONGEST_PARAMETER]) for key, value in _settings(recipe).items()]
            client.log_batch(run_id, params=parameters)
        client.update_run(run_id, status="RUNNING")
        self.run_id = run_id

    def send(self, steps: Steps) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        # With slashes, its file store could not hold both eval/reward and eval/reward/math.
        metrics = [
            Metric(re.sub(r"[^\w.-]", "_", name.replace("/", ".")), value, now, step)
            for step, values in steps.items()
            for name, value in values.items()
        ]
        self._client.log_batch(self.run_id, metrics=metrics)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self.run_id, _MLFLOW_STATUS[ending])

    def _is_deleted(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "deleted")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return True


def _settings(recipe: Recipe) -> dict[str, Any]:
    in_force = {f"algorithm.{key}": value for key, value in vars(recipe.algorithm.method).items()}
    given = {
        key: value for key, value in leaves(recipe.model_dump(include=_SHARED_SETTINGS)) if not key.endswith(".rewards")
    }
    return given | in_force | recipe.reward_weights


TRACKERS: dict[str, Callable[[RunFolder, Recipe, str | None, int], Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "mlflow": Mlflow,
}
