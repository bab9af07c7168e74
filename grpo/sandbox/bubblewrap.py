"""What a sandbox holds: this Python with its packages, read-only, and an empty scratch folder."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from grpo.errors import SandboxUnavailable

SWITCH = "GRPOFLOW_SANDBOX"
SCRATCH = "/tmp"
_SCRATCH_BYTES = 2**26
PYTHON = str(Path(sys.executable).resolve())
PACKAGES = sorted({sysconfig.get_path(kind) for kind in ("purelib", "platlib")})
HARNESS = Path(__file__).with_name("inside")
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")


def is_switched_off() -> bool:
    return os.environ.get(SWITCH) == "off"


def unavailable(cause: object) -> SandboxUnavailable:
    return SandboxUnavailable(
        f"The sandbox cannot start: {str(cause).strip().rstrip('.')}. It needs bubblewrap 0.7 or later, libseccomp, "
        "and user namespaces. Run `apt-get install bubblewrap libseccomp2`, or `conda install -c conda-forge "
        "bubblewrap`. In Docker, add `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`. "
        f"To run the model's programs with all your own rights instead, set the variable {SWITCH} to off."
    )


def bubblewrap(seccomp_descriptor: int) -> list[str]:
    """The start of a command. It mounts no /proc, which is also what lets it start inside a container."""
    if not (program := shutil.which("bwrap")):
        raise unavailable("there is no `bwrap` on the PATH")
    libraries = (str(Path(sys.base_prefix).resolve() / name) for name in ("lib", "lib64"))
    visible = dict.fromkeys((*_SYSTEM, *libraries, PYTHON, *PACKAGES, str(HARNESS)))
    return [
        *(program, "--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
        *("--as-pid-1", "--new-session", "--die-with-parent", "--seccomp", str(seccomp_descriptor)),
        # First, as some of what is visible may lie below it.
        *("--size", str(_SCRATCH_BYTES), "--tmpfs", SCRATCH, "--chdir", SCRATCH),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *(word for path in _DEVICES for word in ("--dev-bind", path, path)),
        *("--remount-ro", "/"),
    ]
