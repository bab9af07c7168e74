"""vLLM's CUDA platform under the null driver: which kernels it takes, and that it starts, sleeps and wakes."""

import os
import sys
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

from checkpoints.tensor_files import SafetensorsFolder
from gpu.generators.protocol import Request
from gpu.processes.variables import RANK_VARIABLE
from gpu.workers.ranks import Ranks
from grpo.algorithm.rollouts import Sampling
from grpo.errors import BadInput
from tests.support.null_gpu import counter
from tests.support.null_gpu.process import NullGpuProcess
from tests.support.parts import plan_for
from tests.support.vllm_null_gpu import cuda_platform, environment

pytestmark = pytest.mark.slow

VLLM = ("generator.backend=vllm", "model.dtype=bfloat16")
TWO_RANKS = ("cluster.kind=ray", "generator={colocated: false, tensor_parallel: 2}")
OFFLINE = {"attention": "FlashAttentionBackend", "experts": "triton", "delta rule": "triton"}
OFFLINE |= dict.fromkeys(("FlashInfer", "its sampler", "fused all-reduce", "symmetric memory"), False)


@pytest.fixture(scope="module")
def env(null_gpu, tmp_path_factory):
    return environment(null_gpu, tmp_path_factory.mktemp("vllm-driver"))


@pytest.fixture(scope="module")
def on_cuda(env):
    with closing(NullGpuProcess(env)) as process:
        yield process.call


@contextmanager
def _as_a_new_worker(variables):
    """On a machine that has nvcc, and no network."""
    platform = cuda_platform()
    from vllm import envs
    from vllm.utils.flashinfer import has_flashinfer

    envs.disable_envs_cache()
    has_flashinfer.cache_clear()
    if sys.modules.get("flashinfer", True) is None:
        del sys.modules["flashinfer"]
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("vllm.utils.flashinfer.shutil"),
        mock.patch("requests.Session.request", side_effect=OSError) as request,
    ):
        yield platform
    request.assert_not_called()


def _kernels(folder, major, settings=(), variables=()):
    with _as_a_new_worker(variables) as platform:
        from vllm import envs
        from vllm.config import set_current_vllm_config
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import _resolve_gdn_prefill_backend
        from vllm.platforms.interface import DeviceCapability
        from vllm.utils.flashinfer import has_flashinfer
        from vllm.v1.attention.selector import AttentionSelectorConfig

        from gpu.generators.vllm_environment import prepare_process
        from gpu.generators.vllm_settings import engine_arguments

        plan = plan_for(folder, *VLLM, *TWO_RANKS, *settings, device="cuda")
        with mock.patch.object(type(platform), "get_device_capability", return_value=DeviceCapability(major, 0)):
            prepare_process(plan)
            config = EngineArgs(**engine_arguments(folder, plan)).create_engine_config()
            with set_current_vllm_config(config):
                layer = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
                attention = platform.get_attn_backend_cls(config.attention_config.backend, layer)
            return {
                "attention": attention.rpartition(".")[2],
                "experts": config.kernel_config.moe_backend,
                "delta rule": _resolve_gdn_prefill_backend(config)[1],
                "FlashInfer": has_flashinfer(),
                "its sampler": envs.VLLM_USE_FLASHINFER_SAMPLER,
                "fused all-reduce": config.compilation_config.pass_config.fuse_allreduce_rms,
                "symmetric memory": envs.VLLM_ALLREDUCE_USE_SYMM_MEM,
            }


@pytest.mark.parametrize("major", [8, 9, 10], ids=["A100", "H100", "B200"])
def test_the_default_kernels_need_no_network_no_nvcc_and_no_other_gpu(on_cuda, tiny, major):
    assert on_cuda(_kernels, tiny("qwen3"), major) == OFFLINE


@pytest.mark.parametrize(
    ("setting", "variables", "changes"),
    [
        ("attention_backend=TRITON_ATTN", {}, {"attention": "TritonAttentionBackend"}),
        ("enable_flashinfer_autotune=false", {}, {}),
        ("enforce_eager=false", {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}, {"symmetric memory": True}),
        ("enforce_eager=false", {"VLLM_USE_FLASHINFER_SAMPLER": "1"}, {"FlashInfer": True, "its sampler": True}),
        ("moe_backend=flashinfer_cutlass", {}, {"FlashInfer": True, "experts": "flashinfer_cutlass"}),
        ("additional_config.gdn_prefill_backend=flashinfer", {}, {"FlashInfer": True, "delta rule": "flashinfer"}),
        ("compilation_config.pass_config.fuse_allreduce_rms=true", {}, {"FlashInfer": True, "fused all-reduce": True}),
    ],
)
def test_a_kernel_that_is_asked_for_is_used(on_cuda, tiny, setting, variables, changes):
    settings = ["generator.vllm.attention_backend=FLASH_ATTN", f"generator.vllm.{setting}"]
    assert on_cuda(_kernels, tiny("qwen3"), 9, settings, variables) == OFFLINE | changes


def _prepared_cache(folder, rank, *settings):
    with _as_a_new_worker({RANK_VARIABLE: str(rank), "VLLM_CACHE_ROOT": "/cache"}):
        from vllm import envs

        from gpu.generators.vllm_environment import prepare_process

        sys.modules["flashinfer"] = None
        prepare_process(plan_for(folder, *VLLM, *settings, device="cuda"))
        return envs.VLLM_CACHE_ROOT


def test_each_worker_has_a_compile_cache_of_its_own(on_cuda, tiny):
    assert [on_cuda(_prepared_cache, tiny("qwen3"), rank) for rank in (0, 3)] == ["/cache", "/cache/generator-3"]


def test_asking_for_flashinfer_without_having_it_is_refused(on_cuda, tiny):
    with pytest.raises(BadInput, match=r"`generator\.vllm\.attention_backend` needs FlashInfer, which is not inst"):
        on_cuda(_prepared_cache, tiny("qwen3"), 0, "generator.vllm.attention_backend=FLASHINFER")


def _start_sleep_and_refit(folder, *settings):
    """Returns whether the V2 runner was used."""
    with _as_a_new_worker({}):
        from gpu.generators.vllm_generator import VllmGenerator

        settings = ("rollout.temperature=0.6", "generator.vllm.kv_cache_memory_bytes=2000000000", *settings)
        plan, files = (
            plan_for(folder, *VLLM, "generator.max_batch=8", *settings, device="cuda"),
            SafetensorsFolder(folder),
        )
        generator, used = VllmGenerator(folder, plan, files.described, Ranks()), counter("used")
        hidden = torch.zeros((1, plan.architecture.width), dtype=torch.bfloat16, device="cuda")
        assert generator._model.compute_logits(hidden).dtype == torch.float32
        for _ in range(2):
            stream = generator.stream(Sampling(2, 8, 0.6), frozenset())
            stream.add(Request(np.arange(1, 20), 0), [(0, 0), (0, 1)])
            stream.advance()  # The pass is then in flight. No token ever arrives, as all values are zero.
            generator.sleep()
            generator.begin_refit()
            generator.load([(name, files.read(name).cuda()) for name in files.described])
            generator.finish_refit()
            assert used.value < 10**9
            generator.wake()
            assert used.value > 2 * 10**9
        return generator._llm.llm_engine.vllm_config.use_v2_model_runner


def test_the_engine_starts_and_its_cache_wakes_last(on_cuda, tiny):
    assert on_cuda(_start_sleep_and_refit, tiny("qwen3"), "generator.vllm.enforce_eager=true")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3", "moe"])
def test_with_compiled_layers_and_cuda_graphs_on_both_model_runners(env, tiny, kind):
    with closing(NullGpuProcess(env)) as process:  # A process can hold only one engine that sleeps.
        assert process.call(_start_sleep_and_refit, tiny(kind)) == (kind == "qwen3")
