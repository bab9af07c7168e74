"""The real engine, in a process of its own: it changes threads, process groups and the environment."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from checkpoints.publishing.delivery import publish_path
from gpu.generators.protocol import Request
from gpu.workers.ranks import Ranks
from grpo.algorithm.rollouts import Sampling
from grpo.config.recipe import Publish
from grpo.errors import BadInput
from grpo.planning.plan import Gpu, make_plan
from tests.gpu.generator_checks import TRUNCATIONS, check_episodes, check_generator, check_images
from tests.support.parts import plain_logprobs, plan_for, samples_of, trained_checkpoint
from tests.support.vision_models import VISION_KINDS
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = pytest.mark.slow


@contextmanager
def process_with(env):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_extend_path) as pool:
        with mock.patch.dict(os.environ, env):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(_plainly, function, *arguments).result()


def _extend_path():
    """A spawned process takes its parent's path, and not PYTHONPATH."""
    sys.path += os.environ.get("PYTHONPATH", "").split(os.pathsep)


def _plainly(function, *arguments):
    try:
        return function(*arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from None
    finally:
        from vllm.distributed import cleanup_dist_env_and_memory
        from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

        cleanup_dist_env_and_memory()
        _ROPE_DICT.clear()  # Engines in one process share these modules, and a failed refit leaves them unusable.


@pytest.fixture(scope="module")
def on_cpu(vllm_on_cpu):
    with process_with(vllm_on_cpu) as call:
        yield call


CASES = [("llama", 0.6, "staged"), ("qwen3", 1.0, "combined"), ("moe", 1.0, "staged"), ("router-bias", 1.0, "staged")]


@pytest.mark.parametrize(("kind", "temperature", "wake"), CASES)
def test_on_a_cpu(tiny, on_cpu, kind, temperature, wake):
    settings = ["generator.backend=vllm", ENGINE_ON_CPU, f"rollout.temperature={temperature}", f"generator.wake={wake}"]
    on_cpu(check_generator, tiny(kind), "cpu", *settings)


@pytest.mark.parametrize("sampling", TRUNCATIONS)
def test_with_top_p_and_top_k(tiny, on_cpu, sampling):
    on_cpu(check_generator, tiny(), "cpu", "generator.backend=vllm", ENGINE_ON_CPU, sampling)


def test_another_moe_backend_is_refit_layer_by_layer(tiny, on_cpu):
    on_cpu(
        check_generator, tiny("moe"), "cpu", "generator.backend=vllm", ENGINE_ON_CPU, "generator.vllm.moe_backend=auto"
    )


def test_with_lora(tiny, on_cpu):
    on_cpu(check_generator, tiny(), "cpu", "generator.backend=vllm", ENGINE_ON_CPU, "model.lora.rank=4")


@pytest.mark.parametrize("kind", VISION_KINDS)
def test_with_images(tiny, on_cpu, kind):
    on_cpu(check_images, tiny(kind), "cpu", "generator.backend=vllm", ENGINE_ON_CPU)


def test_with_images_of_one_tile(tiny, on_cpu, tmp_path):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    AutoProcessor.from_pretrained(folder, do_image_splitting=False).save_pretrained(folder)
    on_cpu(check_images, folder, "cpu", "generator.backend=vllm", ENGINE_ON_CPU)


def test_with_tools_and_an_environment(tiny, on_cpu):
    on_cpu(check_episodes, tiny("calling"), "cpu", "generator.backend=vllm", ENGINE_ON_CPU)


def _accept(folder, override):
    from gpu.generators.vllm_settings import require_accepted

    require_accepted(folder, plan_for(folder, "generator.backend=vllm", override))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("enforce_eagr=true", "Did you mean `enforce_eager`"),
        ("enforce_eager=no", "should be a valid boolean"),
        ("dtype=float16", "`model.dtype` decides it"),
        ("logprobs_mode=raw_logprobs", "cannot be set"),
        ("gpu_memory_utilization=7", "vLLM refuses"),
        ("moe_backend=nonesuch", "should be 'auto', 'triton'"),
        ("compilation_config=3", "should be a mapping"),
        ("compilation_config.cudagraph_mod=NONE", "Did you mean `cudagraph_mode`"),
    ],
)
def test_engine_arguments_are_checked_against_vllm(tiny, on_cpu, setting, message):
    with pytest.raises(BadInput, match=message):
        on_cpu(_accept, tiny(), f"generator.vllm.{setting}")


def _arguments_on_a_gpu(folder):
    from gpu.generators.vllm_settings import engine_arguments

    plan = plan_for(folder, "generator.backend=vllm")
    hardware = replace(plan.hardware, gpu=Gpu("card", 24 * 10**9, 24 * 10**9))
    return engine_arguments(folder, make_plan(plan.recipe, hardware, plan.architecture, 100))


def test_on_a_gpu_the_engine_can_sleep_and_uses_triton_for_experts(tiny, on_cpu):
    arguments = on_cpu(_arguments_on_a_gpu, tiny("moe"))
    assert (arguments["enable_sleep_mode"], arguments["moe_backend"]) == (True, "triton")


def _sample_from(folder, prompt_ids):
    from gpu.generators.vllm_generator import VllmGenerator

    generator = VllmGenerator(folder, plan_for(folder, "generator.backend=vllm", ENGINE_ON_CPU), (), Ranks())
    return samples_of(generator, [Request(prompt_ids, 0)], Sampling(1, 8, 1.0))[0][0]


def _plain_tensor_after_a_refit(folder):
    from gpu.generators.vllm_generator import VllmGenerator

    generator = VllmGenerator(folder, plan_for(folder, "generator.backend=vllm", ENGINE_ON_CPU), (), Ranks())
    generator._model.scale = torch.tensor(0.5)
    for call in (generator.sleep, generator.begin_refit, generator.finish_refit, generator.wake):
        call()
    return generator._model.scale.item()


def test_a_constant_that_is_no_buffer_survives_sleep(tiny, on_cpu):
    assert on_cpu(_plain_tensor_after_a_refit, tiny()) == 0.5


@pytest.mark.parametrize("kind", ["llama", "qwen3", "moe"])
def test_a_published_model_loads_in_vllm_and_gives_the_trainers_logprobs(tiny, on_cpu, tmp_path, kind):
    trainer, checkpoint = trained_checkpoint(tiny(kind), tmp_path)
    publish_path(checkpoint, str(tmp_path / "model"), None, Publish(shard_megabytes=0.1))
    prompt_ids = np.arange(1, 20)
    sample = on_cpu(_sample_from, tmp_path / "model", prompt_ids)
    expected = plain_logprobs(trainer.model, prompt_ids, sample.ids).detach()
    np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)
