"""Each of the doctor's checks can fail, and the others then still report. The workers are forked, without Ray."""

import json
import os
import pkgutil
import re
import shutil
from dataclasses import replace

import psutil
import pytest

from checkpoints.model_config import read_config
from gpu.cluster import client
from gpu.cluster.actor import WorkerRaised
from gpu.cluster.calls import BUILD
from gpu.doctor import examination, node_checks, planning
from gpu.doctor.child_process import ChildProcesses
from gpu.doctor.results import TimedOut
from gpu.doctor.tiny_model import tiny_config
from gpu.doctor.tiny_recipe import tiny_recipe
from gpu.machine.fault import MachineFault
from gpu.models.megatron.families import Blueprint
from gpu.models.megatron.layout import require_divisible
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput
from tests.support import doctor_faults, forked_cluster
from tests.support.needs import require_module
from tests.support.parts import CPU
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = pytest.mark.slow

TWO = ("trainer.workers=2", "generator.workers=1")
ON_A_CPU = dict.fromkeys((check.name for check in examination.CHECKS), "pass") | {"driver": "skip", "compiler": "skip"}


@pytest.fixture
def doctor(tmp_path, monkeypatch, vllm_on_cpu):
    """`faults` names, by check or by role, the class in `doctor_faults` that takes the place of its workers."""
    forked_cluster.install(monkeypatch, vllm_on_cpu)
    submit, faults = client.Cluster.submit, {}

    def with_faults(cluster, calls, **options):
        for name, (method, arguments) in calls.items():
            if method == BUILD and (fault := faults.get(name.partition("-")[0])):
                calls[name] = method, (getattr(doctor_faults, fault), *arguments[1:])
        return submit(cluster, calls, **options)

    def in_this_process(_, function, arguments, seconds):
        try:
            return pkgutil.resolve_name(function)(*arguments), None
        except BadInput as fault:
            return None, fault

    def examine(*overrides, limits=(), **chosen):
        faults.update(chosen)
        checks = [replace(check, seconds=dict(limits).get(check.name, check.seconds)) for check in examination.CHECKS]
        monkeypatch.setattr(examination, "CHECKS", checks)
        given = ["model.dtype=float32", "cluster.device=cpu", f"cluster.env.PID_FILE={tmp_path / 'pids'}", *overrides]
        reported = []
        results = examination.examine(load_recipe("quickstart", given, workdir=tmp_path), reported.append)
        assert reported == results and not list(tmp_path.glob(".*"))
        assert all(bool(result.remedy) == (result.status == "fail") for result in results)
        return {result.name: result for result in results}

    monkeypatch.setattr(client.Cluster, "submit", with_faults)
    monkeypatch.setattr(ChildProcesses, "call", in_this_process)
    monkeypatch.setattr(planning, "find_hardware", lambda: CPU)
    return examine


def require_only_failed(results, *names, **others):
    found = {name: result.status for name, result in results.items()}
    assert found == ON_A_CPU | dict.fromkeys(names, "fail") | others, "\n".join(map(str, results.values()))


def survivors(pid_file):
    processes = [psutil.Process(pid) for pid in map(int, pid_file.read_text().split()) if psutil.pid_exists(pid)]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def test_wrong_values_are_found_even_in_bfloat16(doctor):
    faults = {"collectives": "LosesAnExchange", "gradient": "IgnoresTheTree", "checkpoint": "ForgetsAMoment"}
    results = doctor(*TWO, "model.dtype=bfloat16", **faults, generator="SamplesFromTheBase")
    require_only_failed(results, *faults, "refit")
    assert results["collectives"].detail.endswith(": all-to-all.")
    assert "differs from that of plain sequences" in results["gradient"].detail
    assert results["checkpoint"].detail.endswith(": exp_avg_sq/model.norm.weight.")
    assert results["refit"].detail.startswith("After refit 1, ")


def test_a_crash_and_a_hang_hide_nothing_and_leave_no_process(doctor, tmp_path):
    faults = {"collectives": "Crashes", "gradient": "Hangs", "generator": "HangsInGenerate"}
    results = doctor(*TWO, limits={"gradient": 3, "refit": 6}, **faults)
    require_only_failed(results, "collectives", "gradient", "refit")
    assert re.match("The worker collectives-1 on .* has died", results["collectives"].detail)
    assert "Segmentation fault" in results["collectives"].log
    for name in ("gradient", "refit"):
        assert "did not finish within" in results[name].detail and "--time-limit" in results[name].remedy
    assert survivors(tmp_path / "pids") == []


def test_full_storage_is_found_and_weights_that_never_change_prove_no_refit(doctor, tmp_path, monkeypatch):
    usage, full = shutil.disk_usage, (tmp_path, node_checks.SHARED_MEMORY)
    monkeypatch.setattr(shutil, "disk_usage", lambda at: usage(at)._replace(free=10**6) if at in full else usage(at))
    results = doctor("model.dtype=bfloat16", trainer="NeverLearns")
    require_only_failed(results, "disk", "shared memory", "refit", collectives="skip")
    assert results["disk"].detail == f"{tmp_path} has 1.0 MB free, and needs at least 1.0 GB."
    assert "--shm-size" in results["shared memory"].remedy
    assert "prove nothing" in results["refit"].detail


@pytest.mark.long
def test_megatron_with_experts_and_the_real_vllm_pass(doctor):
    require_module("megatron")
    trainer = "trainer={backend: megatron, workers: 2, megatron: {tensor_parallel: 2, expert_parallel: 2}}"
    generator = "generator={backend: vllm, tensor_parallel: 2}"
    results = doctor(trainer, generator, ENGINE_ON_CPU)
    require_only_failed(results)
    assert "2 megatron trainer(s)" in results["gradient"].detail and "the vllm generator" in results["refit"].detail


def test_a_machine_that_is_too_small_fails_and_a_recipe_that_none_could_run_is_refused(doctor):
    results = doctor("cluster.device=cuda")
    assert (results["reservation"].status, results["disk"].status, results["refit"].status) == ("fail", "pass", "skip")
    with pytest.raises(BadInput, match="A colocated generator runs on") as refusal:
        doctor("generator.workers=3")
    assert not isinstance(refusal.value, MachineFault)


def test_a_child_process_that_crashes_or_hangs_is_reported_and_killed_with_its_children(tmp_path):
    children = ChildProcesses(env=os.environ | {"PID_FILE": str(tmp_path / "pids")})
    assert children.call("math:sqrt", (9,), 60) == (3, None)
    _, crash = children.call("os:abort", (), 60)
    assert isinstance(crash, WorkerRaised) and "Fatal Python error: Aborted" in str(crash)
    _, overrun = children.call("os:system", ('setsid sleep 600 & echo $$ $! > "$PID_FILE"; wait',), 3)
    assert isinstance(overrun, TimedOut) and survivors(tmp_path / "pids") == []


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["trainer={workers: 18, megatron: {tensor_parallel: 3, pipeline_parallel: 3, expert_parallel: 6}}"],
        ["trainer.megatron={tensor_parallel: 8, context_parallel: 4, pipeline_parallel: 2, expert_parallel: 1}"],
    ],
)
def test_the_tiny_model_divides_by_any_parallelism(overrides, tmp_path):
    recipe = tiny_recipe(load_recipe("qwen3-235b", overrides), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config := tiny_config(recipe)))
    require_divisible(Blueprint(read_config(tmp_path)), recipe.trainer.megatron, "trainer.megatron")
    sizes = ("num_attention_heads", "num_key_value_heads", "vocab_size", "intermediate_size")
    assert all(config[size] % recipe.generator.tensor_parallel == 0 for size in sizes)
    assert ("num_experts" in config) == (recipe.trainer.megatron.expert_parallel > 1)
