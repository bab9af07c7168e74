"""Whole runs on every combination of backends, and the megatron trainer through recovery and publication."""

import itertools
import os
import signal
from typing import get_args

import pytest
import torch
from PIL import Image
from safetensors.torch import load

from checkpoints.store import read_manifest
from checkpoints.tensor_files import checksum
from flows.cli import main
from gpu.models.megatron import acceptance
from grpo.config.recipe import Generator, Trainer
from tests.flows.test_lora_images_turns import turns
from tests.flows.test_many_workers import VLLM, kill
from tests.flows.test_partial import PARTIAL, QUICK, require_a_sound_run
from tests.flows.test_resume import DEMANDING, undisturbed
from tests.support.megatron_cpu import SITECUSTOMIZE
from tests.support.needs import REPOSITORY, require_module
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = pytest.mark.slow

# By trainer, generator and whether they are colocated. Every other combination is refused.
ROUTES = {
    ("fsdp", "torch", True): "shared weights",
    ("fsdp", "torch", False): "broadcast",
    ("fsdp", "vllm", True): "shared memory",
    ("fsdp", "vllm", False): "broadcast",
    ("fsdp", "megatron", False): "broadcast",
    ("megatron", "torch", True): "shared memory",
    ("megatron", "torch", False): "broadcast",
    ("megatron", "vllm", True): "shared memory",
    ("megatron", "vllm", False): "broadcast",
    ("megatron", "megatron", True): "shared weights",
    ("megatron", "megatron", False): "broadcast",
}
TRAINERS = get_args(Trainer.model_fields["backend"].annotation)
GENERATORS = [name for name in get_args(Generator.model_fields["backend"].annotation) if name != "auto"]


@pytest.fixture(autouse=True)
def megatron_in_the_probe(monkeypatch):
    """The workers have the CPU stand-in. The probe runs in this process, which must stay without it."""
    require_module("megatron")
    monkeypatch.setattr(acceptance, "_megatrons_device", lambda: "cpu")


def split(ways, workers=2):
    return f"trainer={{backend: megatron, workers: {workers}, megatron: {{{ways}}}}}"


@pytest.mark.parametrize(("trainer", "generator", "colocated"), itertools.product(TRAINERS, GENERATORS, (True, False)))
def test_every_combination_runs_or_is_refused_by_check(project, forked, tiny, capsys, trainer, generator, colocated):
    kind = "llama" if (trainer == "fsdp") != colocated else "moe"
    settings = [f"model.name={tiny(kind)}", f"generator={{backend: {generator}, colocated: {str(colocated).lower()}}}"]
    settings += [split("tensor_parallel: 2")] if trainer == "megatron" else []
    settings += [ENGINE_ON_CPU] if generator == "vllm" else []
    settings += ["generator.tensor_parallel=2"] if generator == "megatron" and not colocated else []
    route, status = ROUTES.get((trainer, generator, colocated)), main(["check", str(project.recipe), *settings])
    shown = " ".join("".join(capsys.readouterr()).split())
    if route is None:
        assert (status, "generator.colocated=false" in shown, forked.calls) == (2, True, [])
        return
    assert (status, ("a refit moves nothing" if route == "shared weights" else route) in shown) == (0, True)
    project.flow(*settings, "steps=3", "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05", "data.eval=null")
    assert [line["logprob_error"] < 1.001 for line in project.learning()] == [True] * 3
    assert (forked.calls.count("prepare_sending"), project.events("fault")) == (
        0 if route == "shared weights" else 2,
        [],
    )


def test_qwen3_5_refits_vllm_and_replays_its_experts(project, forked, family_model, monkeypatch):
    monkeypatch.setattr("megatron.core.ssm.gated_delta_net.common.HAVE_FLA", True)
    settings = (split("expert_parallel: 2, gdn_kernel_backend: torch"), "optimizer.lr=3e-3", "data.eval=null")
    project.flow(f"model.name={family_model('qwen3.5-moe')}", "steps=2", *VLLM, "rollout.router_replay=true", *settings)
    assert [(line["logprob_error"] < 1.001, line["router_mismatch"] < 0.01) for line in project.learning()] == [
        (True, True)
    ] * 2
    in_force = project.folder.require_record().trainer_settings
    assert (in_force["gdn_kernel_backend"], in_force["expert_model_parallel_size"]) == ("torch", 2)


def test_in_bfloat16_a_pipeline_computes_with_the_values_that_are_published(project, forked, tiny):
    settings = f"model.name={tiny('moe')}", split("pipeline_parallel: 2"), "generator.backend=megatron"
    project.flow(*settings, "model.dtype=bfloat16", "optimizer.lr=1e-5", "steps=2", "data.eval=null")
    witness = read_manifest(project.folder.checkpoints.path(2)).witness
    published = load(project.weights())
    assert witness.checksums == {name: checksum(published[name]) for name in witness.checksums} != {}
    assert len(witness.samples) == 3


def test_the_replicas_of_megatron_pause_and_have_parity_on_fresh_tokens(project, forked):
    project.flow(*PARTIAL, "steps=4", *QUICK, "trainer={backend: megatron, workers: 2}", "generator.backend=megatron")
    assert require_a_sound_run(project, steps=4) > 0
    assert any("logprob_error/fresh" in line for line in project.learning())


def test_the_ranks_of_megatron_play_episodes_together(project, forked, tiny):
    backends = ("trainer={backend: megatron, workers: 2, megatron: {tensor_parallel: 2}}", "generator.backend=megatron")
    project.flow(*turns(project, tiny), *backends, "steps=2", "data.eval=null", "publish.enabled=false")
    assert all(line["logprob_error"] < 1.001 and line["tools/calls"] > 0 for line in project.learning())


def test_a_killed_rank_changes_nothing(project, forked, tiny):
    settings = (*DEMANDING, f"model.name={tiny('moe')}", split("expert_parallel: 2"), "generator.backend=megatron")
    expected = undisturbed(project, *settings)
    forked.before("train", lambda: kill(project, "trainer", 1), call=2)
    forked.before("train", lambda: kill(project, "trainer", 0), call=7)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == expected
    assert len(project.events("fault")) == 2


def test_a_vision_language_run_learns_from_its_images_without_a_refit_and_survives_a_kill(project, forked, tiny):
    for at, colour in enumerate(("red", "blue")):
        Image.new("RGB", (32, 32), colour).save(project.path / f"{at}.png")
    project.write_rows("train.jsonl", [{"prompt": "Which?", "image": f"{at}.png", "n": at} for at in range(2)])
    # Only a model that looks can earn more than half.
    project.write_reward("def letters(completion, n):\n    return float(completion[:1].isascii() == bool(n))")
    settings = [f"model.name={tiny('idefics3')}", "data.processor_args.do_image_splitting=false", "data.eval=null"]
    settings += ["trainer.backend=megatron", "generator.backend=megatron", "steps=24", "checkpoint.every=8"]
    settings += ["rollout={prompts: 2, group: 48, max_new_tokens: 1}", "optimizer.lr=3e-3"]
    expected = undisturbed(project, *settings)
    forked.before("train", lambda: kill(project, "trainer", 0), call=11)
    project.flow(*settings)
    assert (project.weights(), project.learning(), len(project.events("fault"))) == (*expected, 1)
    rewards = [line["reward/mean"] for line in project.learning()]
    assert (sum(rewards[:3]) / 3 < 0.65, sum(rewards[-3:]) / 3 > 0.85) == (True, True), rewards
    assert forked.calls.count("prepare_sending") == 0


def test_a_run_moves_from_tensor_to_pipeline_parallel_and_to_fsdp_within_rounding(project, forked):
    settings = ("steps=6", "optimizer={lr: 1e-3, eps: 1e-3}", "data.eval=null")
    project.flow(*settings, output="alone")
    for ways, steps in (("tensor_parallel: 2", 3), ("pipeline_parallel: 2", 3)):
        forked.before("train", lambda: os.kill(os.getpid(), signal.SIGINT), call=steps + 1)
        with pytest.raises(KeyboardInterrupt):
            project.flow(*settings, split(ways), "generator.backend=megatron")
    assert project.folder.checkpoints.steps() == [2, 4]
    project.flow(*settings)
    torch.testing.assert_close(load(project.weights()), load(project.weights("alone")), atol=1e-5, rtol=0)


@pytest.mark.ray
@pytest.mark.long
def test_the_command_learns_on_ray_and_its_checkpoint_publishes_without_megatron(served, tmp_path_factory):
    shim = tmp_path_factory.mktemp("shim")
    (shim / "sitecustomize.py").write_text(SITECUSTOMIZE)
    plain, served.env = served.env, served.env | {"PYTHONPATH": f"{shim}:{REPOSITORY}", "TORCHDYNAMO_DISABLE": "1"}
    settings = ("steps=15", "optimizer.lr=5e-3", "rollout.prompts=4", "checkpoint.every=15", "publish.enabled=false")
    served.command("run", "recipe.yaml", "trainer.backend=megatron", "generator.backend=megatron", *settings)
    rewards = [line["reward/mean"] for line in served.learning()[1:]]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:2]) / 2 + 0.25
    assert "nothing to move" in (served.folder.logs / "flow.log").read_text()
    (shim / "sitecustomize.py").write_text("import sys\nsys.modules['megatron'] = None\n")
    served.env = plain | {"PYTHONPATH": str(shim)}
    served.command("publish", "run", "--to", "published")
    served.command("verify", "published")
