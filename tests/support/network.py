"""Network namespaces that reach nothing outside, for servers that listen on every address."""

import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.needs import require_program, require_root, unshared


@contextmanager
def private_network():
    """Has only loopback. Yields the start of a command that runs in it. Whatever that starts ends with the block."""
    with _namespaces("--net") as holder:
        yield [require_program("nsenter"), f"--net=/proc/{holder}/ns/net"]


@contextmanager
def debian_machines(addresses, folder):
    """Two machines on one cable, with these addresses by name. Yields for each the start of a command that runs there.

    As on Debian, /etc/hosts gives a machine's own name as 127.0.1.1.
    """
    ip, nsenter = require_program("ip"), require_program("nsenter")
    with ExitStack() as stack:
        holders = {name: stack.enter_context(_namespaces("--net", "--uts", "--mount")) for name in addresses}
        # Entering a mount namespace would change the working folder to the root.
        on = {
            name: [nsenter, f"--target={pid}", "--net", "--uts", "--mount", "--wd=."] for name, pid in holders.items()
        }
        first, second = map(str, holders.values())
        cable = ["name", "eth0", "netns", first, "type", "veth", "peer", "name", "eth0", "netns", second]
        subprocess.run([*on[next(iter(on))], ip, "link", "add", *cable], check=True)
        for name, address in addresses.items():
            names = addresses | {"localhost": "127.0.0.1", name: "127.0.1.1"}
            (hosts := folder / f"hosts-{name}").write_text("".join(f"{at} {host}\n" for host, at in names.items()))
            script = (
                f"echo {name} > /proc/sys/kernel/hostname && mount --bind {hosts} /etc/hosts"
                f" && {ip} addr add {address}/24 dev eth0 && {ip} link set eth0 up"
            )
            subprocess.run([*on[name], "sh", "-c", script], check=True)
        yield on


@contextmanager
def _namespaces(*flags):
    """Yields the pid of the process that holds them."""
    require_root()
    ip = require_program("ip")
    # Without a second address, the resolver takes the machine for one that has no IPv4.
    script = f"{ip} link set lo up && {ip} addr add 127.0.0.2/8 dev lo && echo up && exec cat"
    with subprocess.Popen(
        [*unshared(*flags), "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline() == b"up\n"
        try:
            yield holder.pid
        finally:
            _end_all_in(holder.pid)


def _end_all_in(holder):
    inside = Path(f"/proc/{holder}/ns/net").readlink()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if Path(f"/proc/{process.pid}/ns/net").readlink() == inside:
                process.kill()
