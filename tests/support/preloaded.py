"""What the fork server imports, so that its children need not."""

import importlib
import importlib.util
import os

_NAMES = ["gpu.model_worker", "flows.training"]
_NAMES += [f"transformers.models.{kind}.modeling_{kind}" for kind in ("llama", "qwen3", "qwen3_moe")]
if importlib.util.find_spec("vllm") and "VLLM_CPU_OMP_THREADS_BIND" in os.environ:
    _NAMES += ["gpu.generators.vllm_generator", "tests.support.vllm_cpu.worker"]
for _name in _NAMES:
    importlib.import_module(_name)
