"""The other end of the package `grpoflow`: reads one request, runs it as a command, and writes how it ended."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from checkpoints.files import write_whole
from checkpoints.run_folder import RunFolder
from flows.cli import outcome_of, run_command
from flows.exiting import exit_with
from grpo.config.recipe_files import as_override, load_recipe

_FUNCTIONS = "{functions}"


def main(answer: Path) -> None:
    request, found = json.loads(sys.stdin.readline()), {"result": ""}
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    status, message = outcome_of(lambda: _run(request, answer.parent, lambda output: found.update(result=output)))
    answer.write_text(json.dumps({"status": status, "message": message} | found))


def _stop_with_the_caller() -> None:
    os.read(0, 1)  # It returns when the caller's end of the pipe is closed.
    os.kill(os.getpid(), signal.SIGTERM)


def _run(request: dict[str, Any], scratch: Path, on_output: Callable[[str], None]) -> int:
    command = request["command"]
    if command == "publish":
        return run_command(command, request["arguments"])
    if (recipe := request["recipe"]) is None:
        (scratch / "recipe.yaml").write_text("{}")
        recipe = str(scratch / "recipe.yaml")
    if command == "eval":
        request["overrides"].append(("steps", 0))
    overrides = _with_functions_in(scratch, request)
    if command != "check":
        output = Path(recipe if command == "resume" else load_recipe(recipe, overrides).output).resolve()
        folder = RunFolder(output)
        folder.require_record() if command == "resume" else folder.require_usable()
        overrides = _with_functions_in(folder.functions, request)
        on_output(str(output))
    return run_command(
        command, {"overrides": overrides} | ({"run": Path(recipe)} if command == "resume" else {"recipe": recipe})
    )


def _with_functions_in(folder: Path, request: dict[str, Any]) -> list[str]:
    """Writes their files, whose names follow from their content, and returns the overrides that name them."""
    for name, source in request["functions"].items():
        write_whole(folder / name, source, private=True)  # It may hold a key.
    place = json.dumps(str(folder))[1:-1]
    overrides = (json.loads(json.dumps(pair).replace(f'"{_FUNCTIONS}/', f'"{place}/')) for pair in request["overrides"])
    return [as_override(key, value) for key, value in overrides]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    exit_with(0)
