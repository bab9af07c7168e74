"""What only a GPU has: sleep, CUDA IPC, compiled layers, and a limit on memory. Whole runs, through the command."""

import os
import shutil
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks.workload import QWEN_7B, WORK, prepare
from gpu.trainers.fsdp import FsdpTrainer
from tests.flows.test_lora_images_turns import all_three, images, lora, turns
from tests.support.needs import require_fla, require_module
from tests.support.network import private_network
from tests.support.parts import made_up_groups, plan_for
from tests.support.project import wait_for
from tests.support.ray_nodes import HEAD, RayNodes

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

LEARNING = ("steps=6", "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05")


@pytest.fixture
def on_gpu(served):
    require_module("vllm")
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
    # Long and repeated, so that a prefix cache that outlived its weights would be used.
    on_gpu.write_rows("train.jsonl", [{"prompt": "Tell me all about it. " * 12}])
    on_gpu.command("run", "recipe.yaml", f"model.name={tiny(kind)}", *LEARNING, *settings)
    assert max(errors(on_gpu)) < (1.001 if "model.dtype=float32" in settings else 1.1)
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


def test_a_model_of_one_and_a_half_billion_parameters_trains_in_24_gb(on_gpu):
    prepare(WORK["gpu"], on_gpu.path)
    ballast = torch.empty(max(torch.cuda.mem_get_info()[0] - 24 * 10**9, 0), dtype=torch.uint8, device="cuda")
    try:
        assert "trainer.optimizer_offload" in on_gpu.command("check", "recipe.yaml", status=2)
        small = [
            "trainer.optimizer_offload=true",
            "trainer.activation_checkpointing=true",
            "trainer.microbatch_tokens=8192",
        ]
        on_gpu.command("run", "recipe.yaml", "steps=3", *small)
    finally:
        del ballast
        torch.cuda.empty_cache()
    assert [line["microbatch_tokens"] for line in on_gpu.learning()] == [8192] * 3
    assert max(errors(on_gpu)) < 1.1
    assert not on_gpu.events("fault")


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


def test_a_model_of_seven_billion_parameters_trains_in_80_gb(on_gpu):
    if torch.cuda.mem_get_info()[0] < 78 * 10**9 or psutil.virtual_memory().available < 115 * 10**9:
        pytest.skip("needs 80 GB on the GPU and 115 GB on the host")
    if shutil.disk_usage(on_gpu.path).free < 130 * 10**9:
        pytest.skip("needs 130 GB of disk, for the model and a checkpoint")
    prepare(replace(WORK["gpu"], shape=QWEN_7B), on_gpu.path)
    on_gpu.command("run", "recipe.yaml", "steps=2", "trainer.optimizer_offload=true", "publish.enabled=false")
    assert max(errors(on_gpu)) < 1.1
    assert not on_gpu.events("fault")
