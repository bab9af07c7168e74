"""The memory estimate and the recovery from too little memory, against torch's real allocator and in real shapes."""

from dataclasses import replace

import pytest
import torch

from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from gpu.trainers.step import train_step
from gpu.workers.backends import new_trainer
from gpu.workers.ranks import Ranks
from grpo.config.recipe_files import load_recipe
from grpo.planning.memory import GB
from grpo.planning.plan import make_plan
from tests.support.needs import long, require_module
from tests.support.null_gpu import counter
from tests.support.real_shapes import full_groups, save_hollow_model

pytestmark = pytest.mark.slow

MEGATRON, RECOMPUTING = "trainer.backend=megatron", "trainer.activation_checkpointing=true"
# With fewer layers, experts and words, as loading goes through the host. Each token's work is that of the real model.
MODELS = {
    "dense": ("Qwen2.5-1.5B", {"num_hidden_layers": 8, "vocab_size": 32000}),
    "moe": ("Qwen3-30B-A3B", {"num_hidden_layers": 4, "num_experts": 16, "vocab_size": 32000}),
    "1.5B": ("Qwen2.5-1.5B", {}),
    "8B": ("Qwen3-8B", {"num_hidden_layers": 12}),
    "30B": ("Qwen3-30B-A3B", {"num_hidden_layers": 12, "num_experts": 16}),
}
PROMPT_TOKENS = 128


@pytest.fixture
def hollow(tmp_path):
    require_module("megatron")
    return lambda name: save_hollow_model(MODELS[name][0], tmp_path, **MODELS[name][1])


def with_room(gigabytes):
    """Earlier tests' trainers may still hold some of the card."""
    counter("capacity").value = counter("used").value + int(gigabytes * GB)


def planned(folder, settings):
    recipe = load_recipe("gsm8k", [f"model.name={folder}", "generator.backend=torch", *settings])
    hardware = replace(find_hardware(), gpu_ids=("0",) * recipe.trainer.workers, host_bytes=None)
    return make_plan(recipe, hardware, read_architecture(folder, recipe.model), PROMPT_TOKENS)


def two_full_passes(plan):
    """A group fills 4,096 tokens, and the second pass has the first one's gradient beside it."""
    return [full_groups(max(plan.fit.microbatch_tokens // 2048, 1), PROMPT_TOKENS, 497)]


def estimated_and_allocated(ranks, folder, settings):
    with_room(1000)
    plan, before = planned(folder, settings), torch.cuda.memory_allocated()
    trainer, launches = new_trainer(folder, plan, ranks), counter("compiled_launches").value
    trainer._compiled_for = trainer.microbatch_tokens  # The shorter lengths need less.
    torch.cuda.reset_peak_memory_stats()
    train_step(trainer, two_full_passes(plan), 1, plan)
    # Flex attention alone is three kernels a layer and pass, and a compiled layer has many more.
    assert (counter("compiled_launches").value - launches > 16 * plan.architecture.layers) or not plan.compiles_layers
    return plan.workload.memory(plan.fit), torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("dense", []),
        ("dense", [RECOMPUTING]),
        long("dense", [MEGATRON, "trainer.compile=false"]),
        long("moe", ["trainer.compile=false"]),
        long("1.5B", []),
        long("1.5B", [RECOMPUTING]),
        long("1.5B", ["model.lora.rank=16"]),
        long("1.5B", [MEGATRON]),
        long("8B", []),
        long("30B", []),
        long("30B", [RECOMPUTING]),
        long("30B", [MEGATRON]),
    ],
    ids=str,
)
def test_the_estimate_is_within_15_percent_of_what_a_step_allocates(on_null_gpu, hollow, model, settings):
    memory, allocated = on_null_gpu(estimated_and_allocated, Ranks(), hollow(model), settings)
    print(f"estimated {(memory.peak - memory.overhead) / GB:.1f} GB, allocated {allocated / GB:.1f} GB")
    assert memory.peak - memory.overhead == pytest.approx(allocated, rel=0.15)


@pytest.mark.long
@pytest.mark.parametrize("settings", [[], [RECOMPUTING], [MEGATRON, "trainer.megatron.tensor_parallel=2"]], ids=str)
def test_so_it_is_on_each_of_two_ranks(on_null_gpus, hollow, settings):
    settings = [*settings, "trainer={workers: 2, compile: false}"]
    for memory, allocated in on_null_gpus(2, estimated_and_allocated, hollow("dense"), settings):
        print(f"estimated {(memory.peak - memory.overhead) / GB:.1f} GB, allocated {allocated / GB:.1f} GB")
        assert memory.peak - memory.overhead == pytest.approx(allocated, rel=0.15)


def microbatches_of_steps(folder, gigabytes, settings, taken=0):
    """`taken` is what another program takes of the card once the run is planned."""
    with_room(gigabytes)
    plan = planned(folder, settings)
    with_room(gigabytes - taken - plan.workload.memory(plan.fit).overhead / GB)
    trainer = new_trainer(folder, plan, Ranks())
    trainer._compile_every_length = lambda: None  # The shorter lengths need less.
    used = [train_step(trainer, two_full_passes(plan), step, plan)["microbatch_tokens"] for step in (1, 2)]
    return plan.fit.microbatch_tokens, used


@pytest.mark.parametrize("settings", [[], long([MEGATRON])], ids=str)
def test_running_out_of_memory_halves_the_microbatch(on_null_gpu, hollow, settings):
    folder, settings = hollow("dense"), [*settings, "trainer.compile=false"]
    assert on_null_gpu(microbatches_of_steps, folder, 80, settings, 58) == (16384, [8192, 8192])


@pytest.mark.long
@pytest.mark.parametrize("gigabytes", [24, 48, 80])
def test_the_gsm8k_recipe_fits_the_usual_cards_as_it_stands(on_null_gpu, hollow, gigabytes):
    tokens, used = on_null_gpu(microbatches_of_steps, hollow("1.5B"), gigabytes, [])
    assert used == [tokens, tokens]
