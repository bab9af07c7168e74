"""Times the trainer's passes as trees and as plain sequences, for a sliding-window and a Gated DeltaNet model."""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from gpu.processes.allocator import keep_freed_memory
from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.rollouts import Completion, Group, GroupId, Score
from grpo.config.recipe_files import load_recipe
from grpo.planning.plan import Plan, make_plan

PROMPT, GROUP, COMPLETION = 2048, 8, 256
_SHAPE = {"vocab_size": 16384, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
_SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
MODELS = {
    "gemma3_text": {"sliding_window": 512, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
    | {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
    | {f"linear_num_{part}_heads": 8 for part in ("key", "value")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    keep_freed_memory()
    for kind, settings in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SHAPE | settings)).save_pretrained(scratch)
            recipe = load_recipe("gsm8k", [f"model.name={scratch}", "generator.backend=torch"])
            architecture = read_architecture(Path(scratch))
            unpacked = replace(architecture, mixing=replace(architecture.mixing, why_no_trees="it is compared"))
            plans = [make_plan(recipe, find_hardware(), one, PROMPT) for one in (architecture, unpacked)]
            trees, plain = (_seconds(Path(scratch), plan, repeats) for plan in plans)
        print(f"{kind}, {plans[0].dtype}: {trees:.2f} s as trees, {plain:.2f} s as sequences, {plain / trees:.1f}x")


def _seconds(folder: Path, plan: Plan, repeats: int) -> float:
    """The median for one group's gradient, after a first that is not counted."""
    trainer, rng, times = FsdpTrainer(folder, plan), np.random.default_rng(0), []
    prompt, *replies = (rng.integers(9, 9999, length, np.int32) for length in (PROMPT, *[COMPLETION] * GROUP))
    logprobs, mask = np.zeros(COMPLETION, np.float32), np.ones(COMPLETION, bool)
    completions = tuple(Completion(ids, logprobs, mask, "", False, Score(rng.random())) for ids in replies)
    for _ in range(repeats + 1):
        began = time.perf_counter()
        trainer.accumulate([Group(GroupId(1, 0, 0), 0, "", prompt, completions)])
        if plan.device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        trainer.discard()
    return statistics.median(times[1:])


if __name__ == "__main__":
    main()
