"""What this machine has."""

import importlib.util
import os
import platform
import re
from pathlib import Path

import psutil
import torch

from checkpoints.host_memory import memory_limit
from gpu.machine.compiler import require_compiler
from gpu.machine.driver import cuda_error, require_usable_cards
from grpo.planning.plan import Gpu, Hardware


def find_hardware() -> Hardware:
    has_vllm = importlib.util.find_spec("vllm") is not None
    if cuda_error():
        return Hardware(_cores(), None, _has_fast_bfloat16(), has_vllm, processor=_processor())
    (free, total), count = torch.cuda.mem_get_info(), torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [part.strip() for part in visible.split(",")][:count] if visible else map(str, range(count))
    gpu = Gpu(torch.cuda.get_device_name(), total, free)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(_cores(), gpu, has_bfloat16, has_vllm, tuple(ids), _processor(), _host_bytes())


def require_usable_cuda(cards: int = 1) -> None:
    """Raises if the driver or the compiler would fail a run on `cards` GPUs. A machine without GPUs passes."""
    require_usable_cards(cards)
    if torch.cuda.is_available():
        require_compiler()


def _has_fast_bfloat16() -> bool:
    """Needs AMX, or AVX-512 BF16 on AMD. Intel's AVX-512 multiplies bfloat16 at half the speed of fp32."""
    is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return torch.cpu._is_amx_tile_supported() or (is_amd and torch.cpu._is_avx512_bf16_supported())


def _processor() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"of {name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _cores() -> int:
    """A container's quota counts too: more threads than that would only wait for each other."""
    cores = len(psutil.Process().cpu_affinity())
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    quota, period = quota_file.read_text().split() if quota_file.exists() else ("max", "1")
    return cores if quota == "max" else max(min(cores, int(quota) // int(period)), 1)


def _host_bytes() -> int:
    """With swap, and within a container's limit."""
    return memory_limit() + psutil.swap_memory().total
