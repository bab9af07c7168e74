"""How much of this machine's memory a process may use."""

from pathlib import Path

import psutil

_GROUPS = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """In bytes: the machine's, or the least that a container, a Slurm job or a login session allows."""
    own = [line[4:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::/")]
    groups = [group for name in own for group in (Path(name), *Path(name).parents)] or [Path()]
    limits = [file.read_text().strip() for group in groups if (file := _GROUPS / group / "memory.max").exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])
