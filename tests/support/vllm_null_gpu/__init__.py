"""Runs vLLM's own CUDA platform under the null driver."""

import importlib.util
import subprocess
from pathlib import Path

from tests.support.needs import require_module, require_program


def environment(null_gpu, folder):
    """From the null driver's variables, those for a process that is to start vLLM."""
    require_module("vllm")
    packages = Path(importlib.util.find_spec("triton").origin).parents[1]
    includes = [f"-I{packages / 'nvidia/cu13/include'}", f"-I{packages / 'triton/backends/nvidia/include'}"]
    library, source = folder / "vllm_driver.so", Path(__file__).with_name("driver.c")
    subprocess.run([require_program("cc"), "-shared", "-fPIC", *includes, "-o", library, source], check=True)
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return null_gpu | loopback | {"LD_PRELOAD": f"{library}:{null_gpu['LD_PRELOAD']}"}


def cuda_platform():
    """Before the rest of vLLM is imported. It would look for cards with NVML, which the driver lacks."""
    from vllm import platforms

    if not (platforms._current_platform and platforms._current_platform.is_cuda()):
        platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
        platforms._current_platform = None
    return platforms.current_platform
