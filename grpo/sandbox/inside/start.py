"""Reads the job, puts this process under its limits, and hands over to the job's role."""

import json
import os
import resource
import site
import sys

_OPEN_FILES = 64


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "r+b") as file:
        job = json.load(file)
        file.truncate(0)  # This tells the caller that the sandbox has started.
    limits = {
        resource.RLIMIT_AS: job["memory_bytes"],
        resource.RLIMIT_CPU: job["seconds"],
        resource.RLIMIT_FSIZE: job["file_bytes"],
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        given = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if given == resource.RLIM_INFINITY else min(most, given),) * 2)
    sys.path[-1:] = [*job["packages"], os.getcwd()]  # noqa: PTH109 (pathlib takes long to import)
    sys.set_int_max_str_digits(0)
    site.setquit()
    if job["role"] == "script":
        from .script import run_script

        run_script(job["source"], echoes=job["echoes"])
        return
    if job["role"] == "program":
        from .program import serve

        serve(job["source"], job["stub"], job["pipes"])
    else:
        from .judge import judge

        judge(job["tests"], job["setup"], job["stub"], job["names"], job["entry_point"], job["pipes"])
    os._exit(0)  # Threads may be left.
