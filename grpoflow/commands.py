"""The commands as functions. They print what the command line prints, and raise its messages."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from grpoflow.errors import BadInput
from grpoflow.functions import FunctionFiles
from grpoflow.process import call
from grpoflow.run import Run

Place = str | os.PathLike[str]
Settings = Mapping[str, Any]


def train(recipe: Place | Settings, overrides: Settings | None = None) -> Run:
    """Trains, or goes on with the run in the recipe's `output`.

    `recipe` is a file, a built-in name, or the settings as a dict. `overrides` has dotted keys such as `optimizer.lr`.
    In both, a reward, a tool or an environment may be a function or a class, and paths start at the working folder.
    """
    return Run(call(_request("run", recipe, overrides)).result)


def evaluate(recipe: Place | Settings, overrides: Settings | None = None) -> Run:
    """Evaluates the recipe's `model.name` without a trainer. The results are step 0 of the returned run."""
    return Run(call(_request("eval", recipe, overrides)).result)


def resume(run: Run | Place, overrides: Settings | None = None) -> Run:
    """Goes on with a run folder and the settings stored in it."""
    return Run(call(_request("resume", _path(run), overrides)).result)


def check(recipe: Place | Settings, overrides: Settings | None = None) -> str:
    """Validates the recipe and tries its rewards. Prints the plan, and returns it too."""
    return call(_request("check", recipe, overrides)).output


def publish(
    run: Run | Place,
    to: Place | None = None,
    *,
    checkpoint: Literal["last", "best"] | int | None = None,
    dtype: Literal["auto", "source", "bfloat16", "float16", "float32"] | None = None,
    shard_megabytes: float | None = None,
    adapter: bool | None = None,
    private: bool | None = None,
    replace: bool = False,
    metric: str | None = None,
) -> None:
    """Publishes a run, a checkpoint or a model folder. What is not given is as in the run's recipe."""
    arguments: dict[str, Any] = {
        "path": _path(run),
        "to": to and os.fspath(to),
        "checkpoint": checkpoint,
        "dtype": dtype,
        "metric": metric,
    }
    arguments |= {"shard_megabytes": shard_megabytes, "adapter": adapter, "private": private, "replace": replace}
    call({"command": "publish", "arguments": arguments})


def _path(run: Run | Place) -> str:
    return os.fspath(run.path if isinstance(run, Run) else run)


def _request(command: str, recipe: Place | Settings, overrides: Settings | None) -> dict[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise BadInput('The overrides must be a dict, such as {"optimizer.lr": 1e-5}.')
    settings = dict(recipe) if isinstance(recipe, Mapping) else {"extends": recipe}
    parent, functions = settings.pop("extends", None), FunctionFiles()
    return {
        "command": command,
        "recipe": parent and os.fspath(parent),
        "overrides": [
            (key, functions.named(key, value)) for key, value in (*settings.items(), *(overrides or {}).items())
        ],
        "functions": functions.sources,
    }
