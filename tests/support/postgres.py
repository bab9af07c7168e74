"""Debian's PostgreSQL, on a socket in a folder of its own."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import require_program


@contextmanager
def running_postgres():
    """Yields the URL that Prefect takes."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("/usr/bin"))
    control, user = require_program(str(programs / "pg_ctl")), None if os.geteuid() else "postgres"
    with tempfile.TemporaryDirectory(prefix="grpoflow-postgres-", dir="/tmp") as folder:
        if user:  # It refuses to run as root.
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            command = [control, "--silent", "--pgdata=data", *arguments]
            subprocess.run(command, user=user, cwd=folder, env={"LANG": "C.UTF-8"}, check=True)

        pg_ctl("initdb", "--options=--username=prefect --auth=trust")
        pg_ctl("start", "--log=log", f"--options=-c listen_addresses= -k {folder}")
        try:
            yield f"postgresql+asyncpg://prefect@/postgres?host={folder}"
        finally:
            pg_ctl("stop", "--mode=immediate")
