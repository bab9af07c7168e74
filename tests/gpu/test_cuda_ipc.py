"""The refit's bucket on a GPU: the allocator can share it, and it is always freed."""

import os
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from gpu.cluster.actor import WorkerActor
from gpu.cluster.messages import Spawn
from gpu.processes.variables import worker_environment
from gpu.refit.transfer import Sender
from grpo.errors import BadInput
from tests.grpo.test_method import plan_on
from tests.support.null_gpu import counter

INHERITED = {
    "PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:4], expandable_segments: True,max_split_size_mb:512",
    "PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync",
}
SHAREABLE = {
    "PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:4],max_split_size_mb:512",
    "PYTORCH_ALLOC_CONF": "",
}


@pytest.mark.parametrize(("uses_cuda_ipc", "expected"), [(True, SHAREABLE), (False, INHERITED)])
def test_a_worker_drops_only_the_inherited_options_that_break_it(tmp_path, monkeypatch, uses_cuda_ipc, expected):
    env = worker_environment("trainer", 0, "0", 1, is_local=False, uses_cuda_ipc=uses_cuda_ipc)
    for name in ("os", "faulthandler", "sys", "forgiving_stream"):  # It would take over this process's output.
        monkeypatch.setattr(f"gpu.cluster.actor.{name}", mock.Mock(getpid=os.getpid))
    with mock.patch.dict(os.environ, INHERITED):
        WorkerActor().set_up(pickle.dumps(Spawn("trainer", None, tmp_path / "log", tmp_path, env)))
        assert {name: os.environ[name] for name in INHERITED} == expected


@pytest.mark.parametrize("name", INHERITED)
def test_such_an_option_in_the_recipe_is_refused(name):
    setting = f"cluster.env.{name}='{INHERITED[name]}'"
    assert plan_on(80, setting, "generator.backend=torch").shares_weights
    with pytest.raises(BadInput, match=f"`cluster.env.{name}` has `(expandable_segments|backend)"):
        plan_on(80, setting)


def _memory_around_an_abandoned_refit():
    weights, used = {"matrix": torch.empty(2**24, device="cuda")}, counter("used")
    trainer = SimpleNamespace(described=weights, weights=lambda: ((name, t.clone()) for name, t in weights.items()))
    sender, before = Sender(trainer, 2**30, torch.device("cuda")), used.value
    torch.empty(2**30, device="cuda")  # As a pass leaves its activations in torch's cache.
    sender.prepare(sends=True, is_colocated=True)
    during = used.value - before
    sender.release()
    return during, used.value - before


@pytest.mark.slow
def test_the_bucket_is_freed_though_the_generator_never_let_go_of_it(on_null_gpu):
    bucket = 2**26
    assert on_null_gpu(_memory_around_an_abandoned_refit) == (bucket, 0)
