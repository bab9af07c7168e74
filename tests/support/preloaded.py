"""What the fork server imports, so that its children need not."""

import gc
import importlib
import importlib.util
import os

from tests.support import megatron_cpu

_NAMES = ["gpu.workers.model_worker", "flows.training"]
_NAMES += [f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "qwen3", "qwen3_moe", "qwen3_next")]
if importlib.util.find_spec("vllm") and "VLLM_CPU_OMP_THREADS_BIND" in os.environ:
    _NAMES += ["gpu.generators.vllm_generator", "tests.support.vllm_cpu.worker"]
if importlib.util.find_spec("megatron"):
    _NAMES += [f"megatron.core.{part}" for part in ("models.gpt", "models.mimo", "ssm.gated_delta_net", "optimizer")]
    megatron_cpu.when_needed()
gc.disable()
for _name in _NAMES:
    importlib.import_module(_name)
gc.freeze()  # Or each child would copy every page that its collections look at.
gc.enable()
