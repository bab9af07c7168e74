"""Runs a command in a process of its own, which the caller's modules and signal handlers cannot reach."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from grpoflow.errors import BadInput, Error, Failed, Paused

_ERRORS: dict[int, type[Error]] = {2: BadInput, os.EX_TEMPFAIL: Paused}
_SHOWN_OF_A_CRASH = 3000


class Answer(NamedTuple):
    result: str
    output: str


def call(request: dict[str, Any]) -> Answer:
    try:
        # Not on the command line, where others could read a key in it.
        message = json.dumps(request, default=_plain) + "\n"
    except (TypeError, ValueError) as error:
        raise BadInput(f"The settings hold what no recipe could: {error}") from None
    with tempfile.TemporaryDirectory(prefix="grpoflow-") as scratch:
        file = Path(scratch, "answer.json")
        output = _run([sys.executable, "-P", "-m", "flows.python_calls", str(file)], message)
        if not file.exists():
            raise Failed(f"grpoflow's process has ended without an answer.\n{output[-_SHOWN_OF_A_CRASH:]}")
        answer = json.loads(file.read_bytes())
    if answer["status"]:
        raise _ERRORS.get(answer["status"], Failed)(answer["message"])
    return Answer(answer["result"], output)


def _run(command: list[str], message: str) -> str:
    """Its output goes through `sys.stdout`, which in a notebook is the cell. It stops when its input is closed."""
    paths = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    lines = []
    # In a session of its own, so that Ctrl-C reaches it once, from here.
    with subprocess.Popen(
        command, env=env, encoding="utf-8", errors="replace", start_new_session=True, **pipes
    ) as child:
        assert child.stdin and child.stdout
        try:
            child.stdin.write(message)
            child.stdin.flush()
            for line in child.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        except BaseException:
            child.send_signal(signal.SIGTERM)
            child.stdout.read()  # Until it has released its workers and its run folder.
            raise
        finally:
            child.wait()
    return "".join(lines)


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers, as a sweep over them gives.
        return value.tolist()
    raise TypeError(f"{type(value).__name__} {value!r:.80}")
