import json
import math
import sys
import time
from dataclasses import asdict
from pathlib import Path

from flows.terminal import say
from gpu.doctor.examination import CHECKS, examine
from gpu.doctor.results import Result
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput, PermanentError
from grpo.units import duration

# It leaves the cluster, the trainer and the generator as they are by default.
_PLAIN_RECIPE = "quickstart"
_NAME_WIDTH = max(len(check.name) for check in CHECKS)


def main(recipe: str | None, overrides: list[str], as_json: bool, time_limit: float | None) -> int:
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise BadInput(f"`--time-limit` takes a number of seconds above 0, and not {time_limit:g}.")
    if recipe and "=" in recipe and not Path(recipe).is_file():
        overrides = [recipe, *overrides]
        recipe = None
    settings, began = load_recipe(recipe or _PLAIN_RECIPE, overrides), time.monotonic()
    if not as_json and not settings.cluster.is_local:
        say(f"Reserving the nodes of the {settings.cluster.kind} cluster. That may mean a wait.", file=sys.stderr)
    try:
        results = examine(
            settings,
            (lambda _: None) if as_json else _show,
            whole_machine=recipe is None and _leaves_workers_open(settings),
            time_limit=time_limit,
        )
    except KeyboardInterrupt:
        raise PermanentError("Interrupted. The doctor has released all that it held.") from None
    failed, seconds = [result for result in results if result.status == "fail"], time.monotonic() - began
    if as_json:
        say(json.dumps({"ok": not failed, "seconds": round(seconds, 1), "checks": [*map(asdict, results)]}, indent=1))
    else:
        for result in (result for result in failed if result.log):
            say(f"\nOutput of `{result.name}`:\n{result.log}\n", file=sys.stderr)
        skipped = sum(result.status == "skip" for result in results)
        passed = len(results) - len(failed) - skipped
        say(f"{passed} passed, {len(failed)} failed and {skipped} left out, in {duration(seconds)}.")
    return 1 if failed else 0


def _show(result: Result) -> None:
    remedy = f"{'' if result.detail.endswith('.') else '.'} Remedy: {result.remedy}" if result.remedy else ""
    say(f"{result.status.upper()}  {result.name:{_NAME_WIDTH}}  {result.seconds:5.1f} s  {result.detail}{remedy}")


def _leaves_workers_open(recipe: Recipe) -> bool:
    """Whether no override says how many workers there are, or where."""
    given = recipe.trainer.model_fields_set | recipe.generator.model_fields_set
    return recipe.cluster.is_local and not given & {"workers", "tensor_parallel", "colocated"}
