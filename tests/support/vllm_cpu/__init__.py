"""A vLLM platform plugin that runs the CUDA wheel's engine on a CPU, with torch in place of the missing kernels."""

import os
from importlib.metadata import distributions

from tests.support.needs import REPOSITORY

HAS_FIRST_RUNNER = any(found.version.startswith("0.26.") for found in distributions(name="vllm"))
"""Later releases have only the model runner that is made of Triton kernels."""
# vLLM counts on Triton where CUDA_VISIBLE_DEVICES is empty.
_WITHOUT_TRITON = {"CUDA_VISIBLE_DEVICES": "-1", "VLLM_USE_V2_MODEL_RUNNER": "0"}
_WITH_INTERPRETED_TRITON = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def platform():
    return f"{__name__}.platform.PlainTorchPlatform"


def plugin_environment(folder):
    registration = folder / "vllm_plain_torch-0.dist-info"
    registration.mkdir()
    (registration / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-plain-torch\nVersion: 0\n")
    (registration / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nplain_torch = {__name__}:platform\n")
    return {
        # On a host where nothing is installed, the packages are on the inherited path.
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), str(REPOSITORY), os.environ.get("PYTHONPATH")])),
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    } | (_WITHOUT_TRITON if HAS_FIRST_RUNNER else _WITH_INTERPRETED_TRITON)


ENGINE_ON_CPU = (
    "generator.vllm={enforce_eager: true, block_size: 32, "
    "kv_cache_memory_bytes: 64000000, gpu_memory_utilization: 0.05}"
)
