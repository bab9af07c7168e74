"""How far vLLM's samples are from the trainer's policy, and what importance sampling mends and costs.

`python -m benchmarks.importance [OVERRIDE...]` samples one batch of the quickstart's prompts in bfloat16.
"""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.in_process import InProcessWorker
from checkpoints.inputs import read_inputs
from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from gpu.trainers.witness import witness_of
from grpo.algorithm.rollouts import Assignment, GroupId, Sampling
from grpo.algorithm.seeding import sampling_seed
from grpo.algorithm.settings import USUAL_IMPORTANCE_CAP
from grpo.config.recipe_files import load_recipe
from grpo.planning.plan import make_plan

_SETTINGS = ("model.dtype=bfloat16", "generator.backend=vllm", "rollout.max_new_tokens=48")
_LONGEST_PROMPT = 256


def ratios(overrides: list[str]) -> np.ndarray:
    """Of the trainer's probability to vLLM's, for each sampled token."""
    recipe = load_recipe("quickstart", [*_SETTINGS, *overrides])
    inputs, rollout = read_inputs(recipe, Path.cwd(), None), recipe.rollout
    plan = make_plan(recipe, find_hardware(), read_architecture(inputs.model.folder, recipe.model), _LONGEST_PROMPT)
    worker = InProcessWorker(inputs.model.folder, plan)
    worker.start_trainer(None, 0)
    worker.start_generator()
    ids = [GroupId(1, 0, slot) for slot in range(rollout.prompts)]
    assignments = [Assignment(at, at.slot, inputs.data.train[at.slot], sampling_seed(recipe.seed, at)) for at in ids]
    groups = worker.generate_groups(
        0, assignments, Sampling(rollout.group, rollout.max_new_tokens, rollout.temperature)
    )
    samples = witness_of(worker._trainer, groups, plan).samples
    theirs = np.concatenate([completion.logprobs for group in groups for completion in group.completions])
    return np.exp(np.concatenate([sample.logprobs for sample in samples]) - theirs)


if __name__ == "__main__":
    found = ratios(sys.argv[1:])
    weights = np.minimum(found, USUAL_IMPORTANCE_CAP)
    figures = {
        "tokens": len(found),
        "error of a token's weight, uncorrected": np.abs(found - 1).mean(),
        "error of a token's weight, corrected": (found - weights).mean(),
        "largest ratio": found.max(),
        "effective sample size, as a share": weights.mean() ** 2 / np.square(weights).mean(),
    }
    print(json.dumps({name: round(float(value), 4) for name, value in figures.items()}))
