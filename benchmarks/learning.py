"""Compares settings by what the model learns with them: `python -m benchmarks.learning --help`.

One worker runs in this process, without Prefect, Ray or checkpoints. The recipe's first reward must be a built-in one.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from benchmarks.in_process import InProcessWorker
from checkpoints.inputs import read_inputs
from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from grpo.algorithm.order import ProblemOrder, SetShare
from grpo.algorithm.rollouts import Assignment, Group, GroupId, Sampling, Score
from grpo.algorithm.seeding import evaluation_seed, sampling_seed
from grpo.config.recipe_files import load_recipe
from grpo.planning.plan import make_plan
from grpo.rewards.functions import load

_LONGEST_PROMPT = 256


def learn(name: str, overrides: list[str]) -> dict[str, object]:
    recipe = load_recipe(name, [*overrides, "generator.backend=torch"])
    inputs, rollout = read_inputs(recipe, Path.cwd(), None), recipe.rollout
    train, held_out = inputs.data.train, inputs.data.eval
    function, signature = load(inputs.rewards.definitions[0])
    architecture = read_architecture(inputs.model.folder, recipe.model)
    worker = InProcessWorker(inputs.model.folder, make_plan(recipe, find_hardware(), architecture, _LONGEST_PROMPT))
    worker.start_trainer(None, 0)
    worker.start_generator()

    def scored(version: int, assignments: list[Assignment], sampling: Sampling) -> list[Group]:
        def judged(group: Group) -> Group:
            totals = (function(c.text, *[group.answer] * ("answer" in signature.names)) for c in group.completions)
            pairs = zip(group.completions, totals, strict=True)
            return replace(group, completions=tuple(replace(c, score=Score(total)) for c, total in pairs))

        return [*map(judged, worker.generate_groups(version, assignments, sampling))]

    def mean(groups: list[Group]) -> float:
        return fmean(c.score.total or 0 for group in groups for c in group.completions)

    walk, rewards, errors = ProblemOrder(recipe.seed, rollout.prompts, [SetShare(len(train))]), [], []
    for step in range(1, recipe.steps + 1):
        ids = [GroupId(step, 0, slot) for slot in range(rollout.prompts)]
        chosen = zip(ids, map(walk.problem_index, ids), strict=True)
        assignments = [Assignment(group, at, train[at], sampling_seed(recipe.seed, group)) for group, at in chosen]
        groups = scored(step - 1, assignments, Sampling(rollout.group, rollout.max_new_tokens, rollout.temperature))
        errors.append(worker.train_on(step, groups)["logprob_error"])
        rewards.append(round(mean(groups), 3))
    asked = [Assignment(GroupId(0, 0, at), at, p, evaluation_seed(recipe.seed, at)) for at, p in enumerate(held_out)]
    greedy = mean(scored(recipe.steps, asked, Sampling(1, rollout.max_new_tokens, 0.0)))
    return {"evaluation": greedy, "logprob_error": round(fmean(errors), 4), "rewards": rewards}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints one line of JSON for each seed and value.")
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--compare", nargs="+", required=True, metavar="OVERRIDE", help="one run for each")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    for seed in given.seeds:
        for choice in given.compare:
            began, found = time.monotonic(), learn(given.recipe, [*given.overrides, choice, f"seed={seed}"])
            line = {"choice": choice, "seed": seed, "seconds": round(time.monotonic() - began)} | found
            print(json.dumps(line), flush=True)
