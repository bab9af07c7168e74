"""Sets a process up for vLLM, so that the engine needs no network, no nvcc and no GPU but its own."""

import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.utils.flashinfer import has_flashinfer

from gpu.processes.variables import RANK_VARIABLE
from grpo.errors import BadInput
from grpo.planning.plan import Plan

_DEFAULTS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It never serves a seeded request, but vLLM would import FlashInfer for it.
    "VLLM_USE_DEEP_GEMM": "0",  # It compiles with nvcc, and only quantized models use it.
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # It maps the other ranks' GPUs, and each rank sees only its own.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # So does this one, which vLLM 0.36 has on.
}
_FLASHINFER_SWITCHES = ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ALLREDUCE_USE_FLASHINFER")
_FLASHINFER_WORDS = ("flashinfer", "trtllm", "fuse_allreduce_rms")


def prepare_process(plan: Plan) -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if plan.dtype == "float32":  # Triton's kernels would round their inputs to ten bits.
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
    if plan.device != "cuda":
        return
    set_default_kernels()
    # Every engine has a rank 0, and vLLM would have them all write the same files of its compile cache at once.
    if rank := int(os.environ.get(RANK_VARIABLE, 0)):
        os.environ["VLLM_CACHE_ROOT"] = str(Path(envs.VLLM_CACHE_ROOT, f"generator-{rank}"))
    asking = [f"`generator.vllm.{key}`" for key, value in plan.recipe.generator.vllm.items() if _asks(key, value)]
    asking += [f"`{name}`" for name in _FLASHINFER_SWITCHES if getattr(envs, name)]
    if not asking:
        hide_flashinfer()
    elif importlib.util.find_spec("flashinfer") is None:
        raise BadInput(
            f"{asking[0]} needs FlashInfer, which is not installed. Remove it, or install flashinfer-python."
        )


def set_default_kernels() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)


def skip_router_warmup() -> None:
    """From Hopper on, vLLM precompiles four large models' router kernels at each start. Let them compile on use."""
    from vllm.model_executor.warmup import kernel_warmup

    kernel_warmup._LL_BF16_WARMUP_MODEL_SHAPES = ()


def _asks(key: str, value: Any) -> bool:
    """Whether a setting turns on one of FlashInfer's kernels."""
    if isinstance(value, Mapping):
        return any(_asks(*item) for item in value.items())
    chosen = key if value is True else str(value).lower()
    return any(word in chosen for word in _FLASHINFER_WORDS)


def hide_flashinfer() -> None:
    """FlashInfer downloads kernels or compiles them with nvcc. If it cannot be imported, vLLM uses other kernels."""
    sys.modules["flashinfer"] = None  # type: ignore[assignment]
    has_flashinfer.cache_clear()
