"""Runs the flow with the shapes of the `qwen3-235b` recipe, and counts what passes through it in each step."""

import json
import os
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from benchmarks.source_tree import TREE
from checkpoints.inputs import Inputs, Survey
from checkpoints.run_folder import RunFolder
from checkpoints.run_log import RunLog
from gpu.cluster import client
from gpu.preflight import preflight
from grpo.data.lengths import Examined
from grpo.planning.architecture import Architecture, TokenMixing
from grpo.planning.plan import Gpu, Hardware, make_plan

_GPUS_PER_NODE = 4
# Memory is not what is measured, and eight real GPUs could not hold the model.
_HARDWARE = Hardware(1, Gpu("stand-in", 2**50, 2**50), has_bfloat16=True, has_vllm=True)
_MODEL = Architecture(
    "Qwen3MoeForCausalLM", 235 * 10**9, 40960, 94, 4096, 12288, 151936, 64, 4, 128, False, TokenMixing(), 25 * 10**8
)


@dataclass
class Measurement:
    bytes: Counter[int] = field(default_factory=Counter)
    """By step: sent to the driver, and received from it."""
    calls: dict[tuple[int, str], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """By step and stage: how many each worker got."""
    metrics: list[dict] = field(default_factory=list)


def measure(folder: Path, ranks: int, groups: int, tokens: int, steps: int = 2) -> Measurement:
    """It needs a Prefect server. The last step has a checkpoint and no refit, so the others are the usual ones."""
    from flows.training import grpo

    found, now = Measurement(), {"step": 0, "stage": ""}
    begin_stage, submit = RunLog.begin_stage, client.Cluster.submit

    class CountingConnection(client.Connection):
        def _send_bytes(self, message):
            found.bytes[now["step"]] += len(message)
            super()._send_bytes(message)

        def _recv_bytes(self, maxsize=None):
            message = super()._recv_bytes(maxsize)
            found.bytes[now["step"]] += message.tell()
            return message

    def counting_submit(cluster, calls, **options):
        found.calls[now["step"], now["stage"]].update(calls.keys())
        return submit(cluster, calls, **options)

    def noting_stage(log, stage, step):
        now.update(step=step or 0, stage=stage)
        begin_stage(log, stage, step)

    driver = [sys.executable, "-P", "-m", "benchmarks.scale.driver", str(ranks // _GPUS_PER_NODE), str(_GPUS_PER_NODE)]
    replacements = (
        (client, "Connection", CountingConnection),
        (client, "python_module", lambda _: driver),
        (client.Cluster, "submit", counting_submit),
        (RunLog, "begin_stage", noting_stage),
        (preflight, "_probe", _survey),
        (preflight, "require_space", lambda *_, **__: None),
    )
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, PYTHONPATH=str(TREE)))
        for holder, name, replacement in replacements:
            patches.enter_context(mock.patch.object(holder, name, replacement))
        grpo(str(_write_project(folder, ranks, groups, tokens, steps)))
    found.metrics = RunFolder(folder / "run").metrics.read()
    return found


def _survey(inputs: Inputs) -> Survey:
    examined = Examined(len(inputs.data.train), [], 100)
    return Survey(make_plan(inputs.recipe, _HARDWARE, _MODEL, 100), {"train": examined}, {}, [], [])


def _write_project(folder: Path, ranks: int, groups: int, tokens: int, steps: int) -> Path:
    from grpo.config.recipe_files import load_recipe

    (folder / "model").mkdir(parents=True)
    (folder / "model" / "config.json").write_text('{"model_type": "qwen3_moe"}')
    save_file({"weight": np.zeros(1)}, folder / "model" / "model.safetensors")
    rows = (json.dumps({"prompt": f"{at} " + "word " * 400, "answer": "1"}) + "\n" for at in range(groups))
    (folder / "train.jsonl").write_text("".join(rows))
    real = load_recipe("qwen3-235b")
    split = real.trainer.megatron.model_dump() if ranks >= real.trainer.workers else {"tensor_parallel": 2}
    recipe = {
        "model": {"name": "./model"},
        "data": {"train": "train.jsonl"},
        "rewards": ["exact"],
        "output": "run",
        "steps": steps,
        "rollout": {"prompts": groups, "group": real.rollout.group, "max_new_tokens": tokens},
        "trainer": {"backend": "megatron", "workers": ranks, "megatron": split},
        "generator": real.generator.model_dump(),
        "cluster": {"kind": "ray", "gpus_per_node": _GPUS_PER_NODE, "scorers": 2},
        "publish": {"enabled": False},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"
