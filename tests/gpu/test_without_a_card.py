"""The CUDA path under the null driver: it runs, its devices and types agree, and its memory is where it should be.

Values all read as zero there, so the tests that are marked `gpu` have to judge those.
"""

import gc
import threading
from dataclasses import replace
from unittest import mock

import psutil
import pytest
import torch

from benchmarks.in_process import InProcessWorker
from gpu.refit.broadcast_group import BroadcastGroup
from gpu.refit.messages import TensorSpan
from gpu.trainers.step import train_step
from gpu.workers.backends import new_teacher, new_trainer
from gpu.workers.ranks import Ranks
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.rollouts import Sampling
from grpo.algorithm.settings import Algorithm
from grpo.config.recipe import Teacher
from grpo.errors import PermanentError
from tests.gpu.generator_checks import with_images
from tests.gpu.test_methods import MINE, with_code
from tests.support.needs import long, require_module
from tests.support.null_gpu import counter
from tests.support.parts import assignments, committed_checkpoint, plan_for, refit, scored
from tests.support.real_shapes import full_groups

pytestmark = pytest.mark.slow

# One type and one length, so that flex attention is compiled as seldom as can be.
SMALL = ("model.dtype=bfloat16", "trainer={microbatch_tokens: 128, compile: false}")
MEGATRON = "trainer.backend=megatron"
RECOMPUTED_NORMS = "trainer.megatron.overrides={recompute_granularity: selective, recompute_modules: [layernorm]}"
OFFLOAD = "trainer.optimizer_offload=true"


def in_null_process(test):
    """Runs the test's body there. `folder` is the tiny model of its `kind`."""

    def outside(on_null_gpu, tiny, tmp_path, kind, settings):
        if MEGATRON in settings:
            require_module("megatron")
        on_null_gpu(_call, test.__name__, tiny(kind), tmp_path, settings)

    outside.body = test
    return outside


def _call(name, folder, scratch, settings):
    globals()[name].body(folder, plan_for(folder, *SMALL, *settings, device="cuda"), scratch)


def started(folder, plan, checkpoint=None, version=0):
    worker = InProcessWorker(folder, plan)
    worker.start_trainer(checkpoint, version)
    return worker


def pageable_bytes(action):
    before = counter("pageable_bytes").value
    action()
    return counter("pageable_bytes").value - before


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ["algorithm={kl: 0.1, updates: 2}", "rollout={top_p: 0.9, top_k: 40}"]),
        ("moe", [OFFLOAD, "trainer.activation_checkpointing=true"]),
        ("llama", ["model.lora.rank=4", "trainer.compile=true"]),
        ("sliding", []),
        ("recurrent", []),
        long("wide-heads", ["model.dtype=bfloat16"]),
        long("sinks", ["rollout.router_replay=true"]),
        ("idefics3", []),
        ("llama", [MEGATRON, "generator.backend=megatron"]),
        ("moe", [MEGATRON, "generator.backend=megatron", "trainer.activation_checkpointing=true"]),
    ],
    ids=str,
)
@in_null_process
def test_a_worker_generates_trains_saves_and_goes_on_from_the_checkpoint(folder, plan, scratch):
    prompts = with_images() if plan.architecture.sees_images else assignments()
    prompts = [replace(one, problem=replace(one.problem, prompt=one.problem.prompt[:24])) for one in prompts]
    checkpoint = None
    for step in (1, 2):
        worker, launches = started(folder, plan, checkpoint, step - 1), counter("compiled_launches").value
        worker.start_generator()
        groups = scored(worker.generate_groups(step - 1, prompts, Sampling(4, 5, 1.0, plan.recipe.rollout.top_p)))
        assert {len(completion.ids) for group in groups for completion in group.completions} == {5}
        worker.train_on(step, groups)
        is_packed = plan.architecture.mixing.why_no_trees is None
        assert (counter("compiled_launches").value > launches) == is_packed
        assert {tensor.device.type for _, tensor in worker._trainer.weights()} == {"cuda"}
        checkpoint = checkpoint or committed_checkpoint(worker._trainer, folder, plan, scratch)


@pytest.mark.parametrize(
    ("kind", "settings"), [long("llama", ["trainer.compile=true"]), ("llama", [MEGATRON])], ids=str
)
@in_null_process
def test_a_teacher_scores_and_a_custom_loss_with_the_entropy_trains(folder, plan, scratch):
    own = {"teacher": Teacher(name="other"), "algorithm": Algorithm(loss=f"{MINE}:of_the_whole_completion", passes=2)}
    plan = with_code(replace(plan, recipe=plan.recipe.model_copy(update=own), teacher=plan.architecture))
    groups, trainer = (
        new_teacher(folder, plan, Ranks()).scored(full_groups(1, 8, 8)),
        new_trainer(folder, plan, Ranks()),
    )
    assert all(len(c.teacher_logprobs) == len(c.ids) for group in groups for c in group.completions)
    with mock.patch.object(trainer, "apply", wraps=trainer.apply) as apply:  # Adam's own count reads as zero here.
        train_step(trainer, [groups], 1, plan)
    assert apply.call_count == 2


@pytest.mark.parametrize(("kind", "settings"), [("llama", []), ("llama", [OFFLOAD]), ("llama", [MEGATRON])], ids=str)
@in_null_process
def test_updates_and_checkpoints_cross_through_pinned_memory(folder, plan, scratch):
    trainer = new_trainer(folder, plan, Ranks())
    trainer.accumulate(full_groups(1, 8, 8))
    # Counts and indices come to less than a byte a parameter.
    assert pageable_bytes(lambda: trainer.apply(1e-3)) < plan.architecture.parameters
    assert pageable_bytes(trainer.snapshot) < plan.architecture.parameters
    assert not any(tensor.is_cuda or tensor.is_pinned() for tensor in trainer.snapshot().weights.values())


@pytest.mark.parametrize(("kind", "settings"), [("llama", [MEGATRON]), ("moe", [MEGATRON])], ids=str)
@in_null_process
def test_a_sleeping_torch_generator_holds_nothing_and_is_refit(folder, plan, scratch):
    trainer = started(folder, plan)
    # CUDA IPC cannot map a block in the process that owns it.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gpu.refit.shared_buffer.attach", lambda handle: trainer._sender._buffer)
        trainer.train_on(1, full_groups(1, 8, 8))
        before, generator = _held(), InProcessWorker(folder, plan)
        generator.start_generator()
        for _ in range(2):
            generator.generate_groups(generator._sampling, assignments(32, "Go on. " * 40), Sampling(8, 2, 1.0))
            assert torch.cuda.memory_reserved() > before[1] + 10**7
            generator.sleep()
            # Its buffers stay, and share the allocator's smallest block with others.
            assert torch.cuda.memory_allocated() - before[0] < plan.architecture.parameters / 10
            assert torch.cuda.memory_reserved() <= before[1] + 2**21
            refit(trainer, generator, 1)
            assert torch.cuda.memory_allocated() - before[0] >= 2 * plan.architecture.parameters


@pytest.mark.parametrize(("kind", "settings"), [("llama", [])], ids=str)
@in_null_process
def test_a_torch_generator_halves_a_batch_whose_cache_does_not_fit(folder, plan, scratch):
    worker, prompts, sampling = started(folder, plan), assignments(32, "Go on. " * 40), Sampling(8, 2, 1.0)
    worker.start_generator()
    before = _held()[1]
    torch.cuda.reset_peak_memory_stats()
    worker.generate_groups(0, prompts, sampling)
    needed = torch.cuda.max_memory_reserved() - before
    _held()
    counter("capacity").value = counter("used").value + needed // 3
    assert len(worker.generate_groups(0, prompts, sampling)) == 32
    assert 8 < worker._engine.generator._max_batch < 256
    _held()
    counter("capacity").value = counter("used").value
    with pytest.raises(PermanentError, match="even for the 256 completions of one prompt"):
        worker.generate_groups(0, prompts[-1:], Sampling(256, 2, 1.0))


def _exactness(folder):
    torch.set_float32_matmul_precision("high")  # As TORCH_ALLOW_TF32_CUBLAS_OVERRIDE does.
    plan = plan_for(folder, device="cuda")
    new_trainer(folder, plan, Ranks())
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, plan.hardware.host_bytes


def test_float32_is_exact_and_the_plan_knows_the_hosts_memory(on_null_gpu, tiny):
    *rounds, host_bytes = on_null_gpu(_exactness, tiny())
    assert not any(rounds)
    assert 10**9 < host_bytes <= psutil.virtual_memory().total + psutil.swap_memory().total


def _held():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", []), ("llama", [MEGATRON]), long("moe", [MEGATRON, RECOMPUTED_NORMS])], ids=str
)
@in_null_process
def test_a_pass_that_fails_anywhere_leaves_nothing_behind(folder, plan, scratch):
    trainer, groups = new_trainer(folder, plan, Ranks()), full_groups(1, 8, 8)
    train_step(trainer, [groups], 1, plan)
    before = _held()[0]
    decoder = trainer.network.module.decoder if plan.recipe.trainer.backend == "megatron" else trainer.model.model
    failures = 0
    for module in decoder.layers[-1].modules():
        with module.register_forward_hook(lambda *_: torch.empty(10**12, device="cuda")):
            try:
                trainer.accumulate(groups)
            except torch.OutOfMemoryError:
                failures += 1
        trainer.discard()
        # A MoE layer keeps its latest routing, which is a few bytes a token.
        assert _held()[0] - before < 10_000, module
    assert failures > 5


def shard_and_broadcast(ranks, folder, scratch):
    plan = plan_for(folder, *SMALL, OFFLOAD, device="cuda")
    trainer = new_trainer(folder, plan, ranks)
    train_step(trainer, [full_groups(ranks.rank, 8, 8)], 1, plan)
    group = BroadcastGroup(GroupRank(ranks.rank, 2, scratch / "link"), "cuda", threading.Event())
    # Both ranks send, as a receiver would read only zeros from this GPU.
    group.send(torch.empty(8, dtype=torch.uint8, device="cuda"), [TensorSpan("weight", "uint8", (8,), 0, 8)])
    group.close()
    held = sum(master.numel() for master in trainer.optimizer.masters.values())
    return held / plan.architecture.parameters, set(trainer.snapshot().weights), set(dict(trainer.weights()))


def test_two_ranks_shard_and_broadcast_through_torchs_nccl_group(on_null_gpus, tiny, tmp_path):
    (held, first, names), (_, second, _) = on_null_gpus(2, shard_and_broadcast, tiny(), tmp_path)
    assert held == 0.5
    assert first and second and sorted([*first, *second]) == sorted(names)
