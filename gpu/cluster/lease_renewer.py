"""Renews an allocation's lease while the flow lives, and cancels the allocation when it ends, however it ends."""

import select
import signal
import subprocess
import sys
from contextlib import suppress
from getpass import getuser
from pathlib import Path

_RENEW_SECONDS = 60


def main(job_name: str, lease: Path) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        # Only the flow holds the other end of the standard input.
        while not select.select([sys.stdin], [], [], _RENEW_SECONDS)[0]:
            with suppress(OSError):
                lease.touch()
    finally:
        # Once only: a later try could hit the job of a restarted flow. If it fails, the lease runs out.
        subprocess.run(["scancel", f"--name={job_name}", f"--user={getuser()}"], timeout=120)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
