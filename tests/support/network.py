"""A network namespace that has only loopback, for servers that listen on every address."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.needs import require_program, require_root, unshared


@contextmanager
def private_network():
    """Yields the start of a command that runs in it. Whatever is started through that ends with the block."""
    require_root()
    ip = require_program("ip")
    # Without a second address, the resolver takes the machine for one that has no IPv4.
    script = f"{ip} link set lo up && {ip} addr add 127.0.0.2/8 dev lo && echo up && exec cat"
    with subprocess.Popen(
        [*unshared("--net"), "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"up\n"
        try:
            yield [require_program("nsenter"), f"--net=/proc/{holder.pid}/ns/net"]
        finally:
            _end_all_in(holder.pid)


def _end_all_in(holder):
    inside = Path(f"/proc/{holder}/ns/net").readlink()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/ns/net").readlink() == inside:
                process.kill()
