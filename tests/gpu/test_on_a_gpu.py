"""What only a GPU has: sleep, CUDA IPC, compiled layers, and a limit on memory. Whole runs, through the command."""

import gc
import os
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu_check import MODEL_VARIABLE
from benchmarks.soundness import planned_microbatch, require_sound
from benchmarks.workload import QWEN_1_5B, QWEN_7B, WORK, prepare, prepare_gsm8k, save_model
from gpu.trainers.fsdp import FsdpTrainer
from tests.flows.test_lora_images_turns import all_three, images, lora, turns
from tests.flows.test_partial import require_a_sound_run
from tests.support.needs import require_fla, require_module
from tests.support.network import private_network
from tests.support.parts import made_up_groups, plan_for
from tests.support.project import wait_for
from tests.support.ray_nodes import HEAD, RayNodes

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LEARNING = ("steps=6", "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05")


def release_the_gpu():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def on_gpu(served):
    require_module("vllm")
    release_the_gpu()  # Of what earlier tests have left in this process.
    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"):
        served.env.pop(name)
        served.env |= {name: os.environ[name]} if name in os.environ else {}
    return served


def errors(project):
    return [line["logprob_error"] for line in project.learning() if line["step"]]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ["model.dtype=bfloat16", "rollout.temperature=0.6"]),
        ("qwen3", ["model.dtype=float32", "generator.wake=combined", "algorithm.kl=0.1"]),
        ("moe", ["model.dtype=bfloat16"]),
        ("moe", ["model.dtype=bfloat16", "generator.vllm.moe_backend=flashinfer_cutlass"]),
        ("llama", ["model.dtype=bfloat16", "generator.backend=torch"]),
        ("llama", ["model.dtype=bfloat16", "trainer.backend=megatron"]),
        ("moe", ["model.dtype=bfloat16", "trainer.backend=megatron"]),
        ("moe", ["model.dtype=bfloat16", "trainer.backend=megatron", "generator.backend=megatron"]),
        ("recurrent", ["model.dtype=bfloat16", "trainer.backend=megatron"]),
        ("recurrent", ["model.dtype=bfloat16", "trainer={backend: megatron, megatron: {gdn_kernel_backend: torch}}"]),
    ],
)
def test_the_generator_follows_the_trainer_through_sleep_and_refit(on_gpu, tiny, kind, settings):
    if kind == "recurrent":
        require_fla()
    if any("flashinfer" in setting for setting in settings):
        require_module("flashinfer")
    # Long and repeated, so that a prefix cache that outlived its weights would be used.
    on_gpu.write_rows("train.jsonl", [{"prompt": "Tell me all about it. " * 12}])
    on_gpu.command("run", "recipe.yaml", f"model.name={tiny(kind)}", *LEARNING, *settings)
    assert max(errors(on_gpu)) < (1.001 if "model.dtype=float32" in settings else 1.1)
    assert not on_gpu.events("fault")


@pytest.mark.parametrize("backend", ["vllm", "torch"])
def test_partial_rollouts_pause_for_the_sleep_and_go_on_after_the_refit(on_gpu, backend):
    partial = "rollout={partial: true, staleness: 2, max_new_tokens: 200}"
    on_gpu.command("run", "recipe.yaml", "steps=6", "optimizer.lr=2e-4", partial, f"generator.backend={backend}")
    assert require_a_sound_run(on_gpu) > 0
    assert not on_gpu.events("fault")


@pytest.mark.parametrize(
    "settings",
    [
        ["generator={colocated: false, vllm: {gpu_memory_utilization: 0.2}}"],
        ["generator={colocated: false, backend: torch}", "rollout.staleness=1", "optimizer.lr=1e-5"],
        ["trainer.backend=megatron", "generator={colocated: false, backend: megatron}"],
        ["trainer.workers=2", "generator={tensor_parallel: 2, vllm: {gpu_memory_utilization: 0.2}}"],
    ],
)
def test_two_ranks_on_one_gpu_refit_and_shard_over_nccl(on_gpu, settings):
    del on_gpu.env["PREFECT_API_URL"]  # That server is outside the private network.
    with private_network() as inside:
        nodes = RayNodes(inside, on_gpu.env)
        on_gpu.env |= nodes.client_env
        for name in ("first", "second"):
            # Both declare the same GPU. With host ids of their own, NCCL takes them for two machines.
            nodes.add(name, "--num-cpus=2", "--num-gpus=1", env={"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo"})
        cluster = f"cluster={{kind: ray, address: '{HEAD}'}}"
        on_gpu.command("run", "recipe.yaml", "model.dtype=bfloat16", *LEARNING, cluster, *settings, prefix=inside)
    assert max(errors(on_gpu)) < 1.1
    assert not on_gpu.events("fault")


@pytest.mark.parametrize("feature", [lora, images, turns, all_three])
def test_lora_images_and_turns_follow_the_trainer_through_sleep_and_refit(on_gpu, tiny, feature):
    on_gpu.command("run", "recipe.yaml", "model.dtype=bfloat16", *LEARNING, *feature(on_gpu, tiny))
    assert max(errors(on_gpu)) < 1.1
    assert not on_gpu.events("fault")


@pytest.mark.parametrize("role", ["trainer", "generator"])
def test_a_killed_worker_is_replaced_on_the_same_gpu(on_gpu, role):
    flow = on_gpu.start("run", "recipe.yaml", "model.dtype=bfloat16", "steps=40")
    wait_for(lambda: on_gpu.step() >= 3, 600)
    os.kill(on_gpu.worker(role).pid, 9)
    assert flow.wait() == 0, on_gpu.output
    assert on_gpu.events("fault")
    assert max(errors(on_gpu)) < 1.1


@pytest.fixture
def large_model(on_gpu):
    """Gives the folder of a model with random weights. pytest would keep it, and the run's checkpoints."""

    def saved(shape):
        if shape == QWEN_1_5B and os.path.isdir(shared := os.environ.get(MODEL_VARIABLE, "")):  # noqa: PTH112
            return Path(shared)
        save_model(replace(WORK["gpu"], shape=shape), on_gpu.path / "weights", "cuda")
        release_the_gpu()
        return on_gpu.path / "weights"

    yield saved
    for folder in (on_gpu.path / "weights", on_gpu.folder.checkpoints.folder, on_gpu.folder.model):
        shutil.rmtree(folder, ignore_errors=True)


def test_the_gsm8k_recipe_trains_in_24_gb_as_it_stands(on_gpu, large_model):
    prepare_gsm8k(on_gpu.path, large_model(QWEN_1_5B))
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - 24 * 10**9, 0), dtype=torch.uint8, device="cuda")
    try:
        microbatch = planned_microbatch(on_gpu.path)
        on_gpu.command("run", "recipe.yaml", "steps=3")
    finally:
        del ballast
        release_the_gpu()
    require_sound(on_gpu.folder, 3, microbatch)


def test_compiled_layers_give_the_eager_gradient_and_other_shapes_compile_nothing(tiny):
    def trainer(compiled):
        return FsdpTrainer(
            tiny(), plan_for(tiny(), "model.dtype=bfloat16", f"trainer.compile={compiled}", device="cuda")
        )

    compiled, eager = trainer("true"), trainer("false")
    for each in (compiled, eager):
        each.accumulate(made_up_groups())
    for name, gradient in eager.optimizer.gradients().items():
        assert (compiled.optimizer.gradients()[name] - gradient).norm() < 0.1 * gradient.norm()
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (2, 200, 300, 500):
            compiled.accumulate((made_up_groups() * 200)[:count])


LARGER_DISK = """
import shutil
usage = shutil.disk_usage
shutil.disk_usage = lambda path: usage(path)._replace(free=10**12)
"""


def test_a_model_of_seven_billion_parameters_trains_in_80_gb(on_gpu, large_model):
    """Two steps, with offload, sleep and refit. It is killed before its checkpoint, which would take 91 GB of disk."""
    if torch.cuda.mem_get_info()[0] < 78 * 10**9 or psutil.virtual_memory().available < 115 * 10**9:
        pytest.skip("needs 80 GB on the GPU and 115 GB on the host")
    if shutil.disk_usage(on_gpu.path).free < 20 * 10**9:
        pytest.skip("needs 20 GB of disk")
    prepare(WORK["gpu"], on_gpu.path, large_model(QWEN_7B))
    (shim := on_gpu.path / "shim").mkdir()
    (shim / "sitecustomize.py").write_text(LARGER_DISK)  # Or the run is refused for that checkpoint.
    on_gpu.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(shim), on_gpu.env.get("PYTHONPATH")]))
    flow = on_gpu.start("run", "recipe.yaml", "steps=100", "checkpoint.every=100", "trainer.optimizer_offload=true")
    try:
        wait_for(lambda: len(on_gpu.folder.metrics.read()) >= 2 or flow.poll() is not None, 600)
        assert flow.poll() is None, on_gpu.output
    finally:
        flow.kill()
        flow.wait()
        on_gpu.require_no_processes(60)
    assert len(errors(on_gpu)) >= 2
    assert max(errors(on_gpu)) < 1.1
    assert all(line["grad_norm"] > 0 for line in on_gpu.learning())
    assert not on_gpu.events("fault")
