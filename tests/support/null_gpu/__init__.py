"""A CUDA driver without a card. Under it torch's dispatch, allocator and compilers run, and all values read as zero."""

import ctypes
import importlib.util
import re
import subprocess
from pathlib import Path

from tests.support.needs import require_module, require_program

# The real ones need no card.
_KEPT = re.compile(r"cudaGetError(String|Name)|nccl(GetVersion|GetErrorString|GetLastError)")


def environment(folder):
    """Builds the driver in `folder`, and gives the variables for a process that is to see it."""
    require_module("triton")
    library = folder / "libcuda.so.1"
    if not library.exists():
        _build(library)
    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "0",
        # A pool of compilers would import torch once more for each core.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def counter(name):
    """One of the driver's `null_gpu_` variables, in a process that runs under it."""
    return ctypes.c_size_t.in_dll(ctypes.CDLL("libcuda.so.1"), f"null_gpu_{name}")


def _build(library):
    packages = Path(importlib.util.find_spec("triton").origin).parents[1]
    cuda = packages / "nvidia" / "cu13"
    replaced = [*cuda.glob("lib/libcudart.so.*"), *cuda.glob("lib/libcublas*.so.*")]
    replaced += packages.glob("nvidia/nccl/lib/libnccl.so.*")
    symbols = subprocess.check_output([require_program("nm"), "--dynamic", "--defined-only", *replaced], text=True)
    names = {*re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)\w+)", symbols)}
    names |= {*re.findall(r"\bcu[A-Z]\w+", (cuda / "include" / "cuda.h").read_text())}
    library.parent.mkdir(parents=True, exist_ok=True)
    others = library.with_name("others.c")
    aliases = [f'long {n}(void) __attribute__((weak, alias("succeed")));' for n in names if not _KEPT.fullmatch(n)]
    others.write_text("\n".join(["static long succeed(void) { return 0; }", *aliases]))
    includes = [f"-I{cuda / 'include'}", f"-I{packages / 'triton/backends/nvidia/include'}"]
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", *includes, "-o", library]
    subprocess.run([require_program("cc"), *options, Path(__file__).with_name("driver.c"), others], check=True)
    library.with_name("libcuda.so").symlink_to(library.name)
