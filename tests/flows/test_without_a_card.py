"""Whole runs on `cuda`, under the null driver."""

import json
import os
import shutil

import psutil
import pytest

from benchmarks.workload import WORK, prepare
from gpu.machine.hardware import find_hardware
from gpu.preflight import probe
from gpu.trainers.fsdp import FsdpTrainer
from grpo.planning.memory import GB
from tests.support.inline_cluster import Killed, install
from tests.support.needs import REPOSITORY
from tests.support.network import private_network
from tests.support.null_gpu import counter, stand_ins
from tests.support.ray_nodes import HEAD, RayNodes

pytestmark = pytest.mark.slow

# All completions are alike there, and would get no backward pass if their rewards were too.
NOISE = "import random\ndef noise(completion): return random.random()\n"


def like_gsm8k(project, model):
    """Only the model's weights and the data are not the recipe's own."""
    rows = [{"question": "1234567890" * (5 + at % 4), "answer": f"#### {at}"} for at in range(80)]
    project.write_rows("train.jsonl", rows[:64])
    project.write_rows("eval.jsonl", [row | {"question": row["question"] + "0"} for row in rows[64:]])
    project.write_reward(NOISE)
    recipe = {"extends": "gsm8k", "model": {"name": str(model)}, "data": {"train": "train.jsonl", "eval": "eval.jsonl"}}
    recipe["algorithm"] = {"max_logprob_gap": 1e9}  # No publication can match what that trainer computes.
    recipe |= {"rewards": ["math", "rewards.py:noise"], "output": "run", "generator": {"backend": "torch"}}
    project.recipe.write_text(json.dumps(recipe | {"cluster": {"scorers": 1}}))


def with_null_gpu(env, null_gpu, folder):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(stand_ins.SITECUSTOMIZE)
    return env | null_gpu | {"PYTHONPATH": os.pathsep.join([str(folder / "site"), str(REPOSITORY)])}


def stop_and_resume(project, server):
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    small = ("steps=3", "checkpoint.every=2", "rollout={prompts: 2, max_new_tokens: 4}")
    small += ("trainer={microbatch_tokens: 512, compile: false}", "data.max_prompt_tokens=100")
    settings = {setting: server[setting.name] for setting in (PREFECT_API_URL, PREFECT_API_AUTH_STRING)}
    with pytest.MonkeyPatch.context() as patch, temporary_settings(settings):
        inline = install(patch)
        patch.setattr(probe, "find_hardware", find_hardware)
        patch.setattr(FsdpTrainer, "_compile_every_length", lambda _: None)
        inline.kill_flow("train", call=3)
        with pytest.raises(Killed):
            project.flow(*small)
        saved, launches = project.folder.checkpoints.steps(), counter("compiled_launches").value
        project.flow(*small)
    return saved, inline.count("train"), counter("compiled_launches").value - launches


def test_a_run_saves_resumes_and_publishes(project, tiny, prefect_server, on_null_gpu):
    like_gsm8k(project, tiny())
    saved, trained, launches = on_null_gpu(stop_and_resume, project, prefect_server)
    assert (saved, trained) == ([2], 4)
    assert launches
    record = project.folder.require_record()
    assert (record.state, record.step, record.hardware.partition(",")[0]) == ("completed", 3, "NVIDIA H100 (null)")
    assert project.weights()


@pytest.mark.long
@pytest.mark.ray
@pytest.mark.timeout(1800)
def test_the_gsm8k_recipe_in_its_real_shape(served, null_gpu):
    if psutil.virtual_memory().available < 21 * GB or shutil.disk_usage(served.path).free < 45 * GB:
        pytest.skip("needs 21 GB of memory and 45 GB of disk, for the checkpoints")
    prepare(WORK["gpu"], served.path)
    like_gsm8k(served, served.path / "model")
    served.env = with_null_gpu(served.env, null_gpu, served.path)
    try:
        assert "16,384 tokens a pass, groups packed as trees, compiled layers" in served.command("check", "recipe.yaml")
        for steps in (2, 3):
            served.command("run", "recipe.yaml", f"steps={steps}", "checkpoint.keep=1", "publish.enabled=false")
            assert steps in served.folder.checkpoints.steps()
    finally:
        shutil.rmtree(served.folder.checkpoints.folder, ignore_errors=True)
        shutil.rmtree(served.path / "model")
    trained = [(line["microbatch_tokens"], line["tokens"], line["no_spread"]) for line in served.learning()[1:]]
    assert trained == [(16384, 32 * 8 * 512, 0)] * 3
    assert [event["step"] for event in served.events("resumed")] == [2]
    assert not served.events("fault")


@pytest.mark.long
@pytest.mark.ray
def test_trainers_on_unequal_cards_all_take_the_smaller_ones_fit(project, null_gpu):
    project.write_reward(NOISE)
    env = with_null_gpu(project.env, null_gpu, project.path)
    with private_network() as inside:
        nodes = RayNodes(inside, project.env)
        project.env |= nodes.client_env
        for name, gigabytes in (("large", 80), ("small", 3.34)):
            own = {key: env[key] for key in (*null_gpu, "PYTHONPATH")} | {"NULL_GPU_GB": str(gigabytes)}
            nodes.add(name, "--num-cpus=2", "--num-gpus=1", env=own)
        cluster = {"kind": "ray", "address": HEAD, "env": {"PYTHONPATH": env["PYTHONPATH"]}}
        settings = [
            "steps=1",
            "model.dtype=bfloat16",
            "trainer={workers: 2, compile: false}",
            "generator.backend=torch",
        ]
        settings += [
            "generator.workers=1",
            "publish.enabled=false",  # This GPU computes nothing, so the model could not be proved.
            "rollout={prompts: 256, max_new_tokens: 2}",
            "data.eval=null",
            "rewards=[rewards.py:noise]",
        ]
        project.command("run", "recipe.yaml", f"cluster={json.dumps(cluster)}", *settings, prefix=inside)
    assert project.folder.require_record().fit.microbatch_tokens == project.learning()[0]["microbatch_tokens"] < 16384
    assert not project.events("fault")
    project.require_no_processes()
