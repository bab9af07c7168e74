"""Sharded trainers, several engines and stale rollouts, in processes that talk over gloo."""

import os
import signal

import pytest
import torch
from safetensors.torch import load

from tests.flows.test_resume import APART, DEMANDING, interrupt, undisturbed
from tests.support.needs import long
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = pytest.mark.slow

STALE = (APART, "rollout.staleness=1")
VLLM = ("generator.backend=vllm", ENGINE_ON_CPU)
ROUTES = {
    "torch beside two trainers": ("trainer.workers=2",),
    "torch, two engines apart": (APART, "generator.workers=2"),
    "vllm beside two trainers, in two parts": (*VLLM, "trainer.workers=2", "generator.tensor_parallel=2"),
    "vllm apart": (*VLLM, "trainer.workers=2", APART),
}


@pytest.mark.parametrize("kind", [long("llama"), "qwen3", "moe"])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_keeps_the_generator_in_step_over_three_refits(project, forked, tiny, route, kind):
    settings = (f"model.name={tiny(kind)}", "optimizer.lr=3e-3", "generator.bucket_megabytes=0.05", "data.eval=null")
    project.flow(*settings, "publish.enabled=false", *ROUTES[route])
    assert [line["logprob_error"] < 1.001 for line in project.learning()] == [True] * 4
    assert (forked.calls.count("prepare_sending"), project.events("fault")) == (3, [])


def kill(project, role, rank):
    workers = project.folder.require_record().workers
    os.kill(next(w.pid for w in workers if (w.role, w.rank) == (role, rank)), signal.SIGKILL)


@pytest.mark.parametrize(
    "placement", [long(()), long((APART, "generator.workers=2")), STALE], ids=["colocated", "apart", "stale"]
)
def test_a_dead_rank_restarts_its_group_and_changes_nothing(project, forked, placement):
    settings = (*DEMANDING, "trainer.workers=2", *placement)
    expected = undisturbed(project, *settings)
    forked.before("train", lambda: kill(project, "trainer", 1), call=2)
    forked.before("receive_weights", lambda: kill(project, "generator", 0), call=3)
    forked.before("finished_save", lambda: kill(project, "trainer", 0))
    forked.before("train", lambda: kill(project, "generator", 0), call=9)
    project.flow(*settings)
    assert (project.weights(), project.learning()) == expected
    assert "trainer-1-attempt-1 has died" in project.events("fault")[0]["message"]


def test_workers_can_be_added_to_a_run_and_end_within_rounding_of_one(project, forked):
    settings = ("optimizer={lr: 1e-3, eps: 1e-3}",)
    project.flow(*settings, output="alone")
    forked.before("train", lambda: os.kill(os.getpid(), signal.SIGINT), call=4)
    with pytest.raises(KeyboardInterrupt):
        project.flow(*settings, "trainer.workers=2")
    project.flow(*settings, "trainer.workers=3", "generator.workers=1")
    torch.testing.assert_close(load(project.weights()), load(project.weights("alone")), atol=1e-5, rtol=0)


def test_a_stale_run_samples_from_one_version_back(project, inline):
    project.flow(*DEMANDING, *STALE, "data.eval=null")
    for step, version in enumerate([0, 0, 1, 2, 3, 4], 1):
        assert {
            int(v) for g in project.folder.rollouts.read(step).groups for c in g.completions for v in c.versions
        } == {version}
    assert [line["logprob_error"] > 1.001 for line in project.learning()] == [False] + [True] * 5


@pytest.mark.parametrize(("method", "call"), [("train", 3), ("begin_save", 1), ("prepare_sending", 3), ("train", 5)])
def test_a_stale_run_resumes_exactly(project, inline, method, call):
    expected = undisturbed(project, *DEMANDING, *STALE)
    interrupt(project, inline, method, call, *DEMANDING, *STALE)
    assert all(project.folder.rollouts.path(step + 1).exists() for step in project.folder.checkpoints.steps())
    project.flow(*DEMANDING, *STALE)
    assert (project.weights(), project.learning()) == expected


def test_a_stale_run_keeps_what_it_had_generated_ahead(project, inline):
    settings = *STALE, "data.eval=null"
    interrupt(project, inline, "begin_save", 1, *settings)
    project.folder.write_record(project.folder.require_record().model_copy(update={"step": 1}))  # As if in `train`.
    project.folder.metrics.replace(project.folder.metrics.read()[:1])
    inline.calls.clear()
    project.flow(*settings)
    assert (inline.count("generate"), project.events("set aside")) == (1, [])
