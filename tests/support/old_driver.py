"""A machine with one H100 whose driver ends at CUDA 12.4. Torch's real CUDA runtime loads it, and gives up."""

import os
import subprocess

from tests.support.needs import require_program

_LIBRARY = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""


def write_nvidia_smi(folder, printed, status=0):
    """Returns a PATH that has it."""
    program = folder / "nvidia-smi"
    program.write_text(f"#!/bin/sh\necho '{printed}'\nexit {status}\n")
    program.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def old_driver(folder):
    """The variables for a process that is to see it."""
    command = [require_program("cc"), "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_LIBRARY, text=True, check=True)
    path = write_nvidia_smi(folder, "NVIDIA H100 80GB HBM3, 550.54.15")
    return {"PATH": path, "LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"}
