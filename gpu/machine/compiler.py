"""Checks that Triton can build the C launchers of its kernels, so that a run fails now and not in step 1."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu.cluster.topology import node_name
from gpu.machine.fault import MachineFault
from gpu.processes.variables import python_module

_BUILD_SECONDS = 120
_SOURCE = """
#include "cuda.h"
#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "trial", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_trial(void) { return PyModule_Create(&module); }
"""
_PYTHON = "{}.{}".format(*sys.version_info)
_INSTALL_GCC = "Install gcc (`apt install build-essential`), or set CC to the path of a C compiler."
# A pattern in the build's output, with the cause and the remedy.
_KNOWN_FAULTS = {
    r"No module named 'triton'": ("Triton is not installed", "Install the version that torch asks for."),
    r"Failed to find C compiler": ("there is no C compiler: neither gcc nor clang is on PATH", _INSTALL_GCC),
    r"(Python|pyconfig)\.h.*(No such file|not found)": (
        f"the headers of Python {_PYTHON} (Python.h) are missing",
        f"Install them: `apt install python{_PYTHON}-dev`, or `dnf install python{_PYTHON}-devel`.",
    ),
    r"libcuda\.so cannot found|cannot find -l:?(lib)?cuda": (
        "it does not find the driver's library libcuda.so.1",
        "Run `ldconfig`, or set TRITON_LIBCUDA_PATH to the folder of that library.",
    ),
    r"failed to map segment": (
        "programs cannot be run from its cache folder",
        "Set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR to folders that are not mounted `noexec`.",
    ),
}


def compiler_name() -> str | None:
    """The C compiler that Triton would use."""
    return os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))


def require_compiler() -> None:
    """In a process of its own, since the compiler prints its complaints straight to the standard error."""
    try:
        done = subprocess.run(
            python_module(__name__),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | {"LC_ALL": "C"},
            timeout=_BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause, remedy = f"the C compiler {compiler_name()} did not finish in {_BUILD_SECONDS} s", _INSTALL_GCC
    else:
        if not done.returncode:
            return
        cause, remedy = _diagnose(done.stderr)
    raise MachineFault(f"Training on a GPU needs Triton, which cannot compile on {node_name()}: {cause}.", remedy)


def _diagnose(printed: str) -> tuple[str, str]:
    for pattern, explanation in _KNOWN_FAULTS.items():
        if re.search(pattern, printed):
            return explanation
    compiler, lines = compiler_name(), printed.strip().splitlines() or ["it printed nothing"]
    if compiler is not None and not shutil.which(compiler):
        return f"CC names the C compiler `{compiler}`, and there is no such program", _INSTALL_GCC
    complaint = next((line for line in lines if "error:" in line), lines[-1])
    return f"building with the C compiler {compiler} failed ({complaint.strip()[-300:]})", _INSTALL_GCC


def _build() -> None:
    from triton import knobs
    from triton.backends.nvidia import driver
    from triton.runtime.build import compile_module_from_src

    # Use an empty cache, so that an earlier build cannot hide a missing compiler, on the real cache's file system.
    caches = os.environ.get("TRITON_CACHE_DIR") or os.environ.get("TORCHINDUCTOR_CACHE_DIR") or tempfile.gettempdir()
    Path(caches).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=caches, ignore_cleanup_errors=True) as knobs.cache.dir:
        compile_module_from_src(_SOURCE, "trial", driver.library_dirs(), driver.include_dirs, driver.libraries)


if __name__ == "__main__":
    _build()
