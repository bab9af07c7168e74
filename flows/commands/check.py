from pathlib import Path

from checkpoints.inputs import Inputs, Survey
from checkpoints.run_folder import RunFolder
from checkpoints.space import require_space
from flows.terminal import say, size, table
from gpu.preflight import preflight, survey
from grpo.plan import Plan, prompt_limit
from grpo.recipe_files import load_recipe

_SHOWN_CHARACTERS = 1000


def main(recipe: str, overrides: list[str]) -> None:
    settings = load_recipe(recipe, overrides)
    inputs, earlier = preflight(settings, Path.cwd(), weights=False)
    found = survey(inputs)
    plan, rollout = found.plan, settings.rollout
    usable = len(inputs.train.problems) - len(found.too_long["train"])
    held_out = f"{len(inputs.eval.problems):,} held out" if inputs.eval else "none held out, so no evaluation"
    gpu, parameters = plan.hardware.gpu, plan.architecture.parameters
    space = require_space(plan, RunFolder(Path(settings.output)))
    rows = [
        ("Model", f"{settings.model.name}: {plan.architecture.name}, {_count(parameters)} parameters"),
        ("Data", f"{usable:,} prompts, {held_out}"),
        ("Rewards", ", ".join(r.label + (f" x {r.weight:g}" if r.weight != 1 else "") for r in settings.rewards)),
        ("Steps", f"{settings.steps:,}, which is {settings.steps * rollout.prompts / usable:.3g} epochs"),
        (
            "Each step",
            f"{rollout.prompts} prompts x {rollout.group} = {rollout.prompts * rollout.group:,} completions of up to "
            f"{rollout.max_new_tokens:,} tokens, {settings.algorithm.updates} update(s)",
        ),
        (
            "Hardware",
            (f"{gpu.name} with {size(gpu.free_bytes)} free, " if gpu else "no GPU, ") + f"{plan.hardware.cores} cores",
        ),
        ("Trainer", _trainer(plan)),
        ("Generator", _generator(plan)),
        ("Scorers", f"{plan.scorers} process(es)"),
        ("Disk space", f"up to {size(space.peak)} ({size(space.checkpoint)} a checkpoint), of {size(space.available)}"),
        (
            "Run folder",
            settings.output + (f", which holds a {earlier.state} run at step {earlier.step}" if earlier else ""),
        ),
        ("First prompt", found.first_prompt[:_SHOWN_CHARACTERS].rstrip()),
    ]
    say(*table(rows), *skipped_prompts(inputs, found))
    if space.peak > space.available:
        say("Warning: the disk may fill up before the run ends.")


def skipped_prompts(inputs: Inputs, found: Survey) -> list[str]:
    limit = prompt_limit(inputs.recipe, found.plan.architecture)
    return [
        f"Skipping {len(indices):,} prompt(s) of more than {limit:,} tokens, "
        f"the first in {data.problems[indices[0]].origin}."
        for data, indices in ((inputs.train, found.too_long["train"]), (inputs.eval, found.too_long["eval"]))
        if data and indices
    ]


def _trainer(plan: Plan) -> str:
    settings, obstacle = plan.recipe.trainer, plan.architecture.why_no_trees
    layout = f"plain sequences, not trees, as {obstacle}" if obstacle else "groups packed as trees"
    compiled = ", compiled layers" if plan.compiles_layers else ""
    return f"{settings.backend} in {plan.dtype}, {settings.microbatch_tokens:,} tokens a pass, {layout}{compiled}"


def _generator(plan: Plan) -> str:
    if plan.shares_weights:
        return f"{plan.generator}, on the trainer's own weights, so a refit moves nothing"
    share = f", {plan.engine_memory_share:.0%} of the GPU while awake" if plan.engine_memory_share else ""
    return f"{plan.generator}, in its own process, refit through {plan.refit}{share}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.3g} billion" if parameters >= 1e9 else f"{parameters / 1e6:.3g} million"
