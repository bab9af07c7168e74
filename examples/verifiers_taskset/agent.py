"""Plays a task of verifiers in a subprocess, which finds the episode's endpoint in its environment variables."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def solve(client, taskset: str, number: int, venv: str = ".venv") -> float:
    programs = HERE / venv / "bin"
    # verifiers runs its harness with uv, and would download that if it were not on the path.
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    command = [programs / "python", HERE / "play.py", taskset, str(number)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return float(done.stdout.split()[-1])
