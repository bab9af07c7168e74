import shlex
from dataclasses import replace
from pathlib import Path

from checkpoints.inputs import Inputs, Survey, Trial, input_warnings
from checkpoints.run_folder import RunFolder, home_of
from checkpoints.space import require_space
from flows.terminal import say, scores, table
from gpu.cluster import slurm
from gpu.preflight.preflight import preflight, survey
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import load_recipe
from grpo.errors import some_of
from grpo.planning.fitting import fits_within
from grpo.planning.memory import GB, Fit, Workload
from grpo.planning.placement import nodes_needed
from grpo.planning.plan import Plan
from grpo.units import size

_SHOWN_CHARACTERS = 2000
_SHOWN_OF_A_REPLY = 40
_USUAL_CARDS = (80, 48, 24)


def main(recipe: str, overrides: list[str]) -> None:
    settings = load_recipe(recipe, overrides)
    inputs, earlier = preflight(settings, home_of(recipe, Path.cwd()), is_rehearsal=True)
    settings = inputs.recipe
    found = survey(inputs)
    plan, parameters = found.plan, found.plan.architecture.parameters
    space = require_space(plan, inputs.model, RunFolder(Path(settings.output)), is_rehearsal=True)
    rows = [
        ("Model", f"{settings.model.name}: {plan.architecture.name}, {_count(parameters)} parameters"),
        *_adapted(inputs),
        *_trained(plan),
        *_amounts(inputs, found),
        *_turns(settings, found),
        ("Algorithm", _algorithm(settings)),
        ("Hardware", _hardware(plan)),
        ("Trainer", _trainer(plan)),
        ("Generator", _generator(plan)),
        ("GPU memory", _memory(plan)),
        ("Disk space", f"up to {size(space.peak)} ({size(space.checkpoint)} a checkpoint), of {size(space.available)}"),
        (
            "Run folder",
            settings.output + (f", which holds a {earlier.state} run at step {earlier.step}" if earlier else ""),
        ),
        ("Rewards", ", ".join(r.label + (f" x {r.weight:g}" if r.weight != 1 else "") for r in settings.rewards)),
        ("Tried on", "\n".join(map(_trial, found.trials))),
        *_left_out(inputs, found),
        ("Stops at", some_of([token or f"id {at}" for at, token in found.stop_tokens.items()], 8) or "no token"),
        ("First prompt", _ends(found.first_prompt, _SHOWN_CHARACTERS).rstrip()),
    ]
    say(*table(rows), *input_warnings(inputs, found), *found.failed_trials)
    if space.peak > space.available:
        say("Warning: the disk may fill up before the run ends.")


def _adapted(inputs: Inputs) -> list[tuple[str, str]]:
    base = inputs.model.adapts
    return [("Starts from", f"{base.name}, with that adapter merged into it")] if base else []


def _trained(plan: Plan) -> list[tuple[str, str]]:
    model, count = plan.recipe.model, _count(plan.architecture.trained_parameters)
    if model.lora:
        return [("Trained", f"a LoRA adapter of rank {model.lora.rank} with {count} parameters")]
    if plan.architecture.is_wrapped:
        tower = "without" if plan.architecture.frozen_parameters else "with"
        return [("Trained", f"{count} parameters, {tower} the vision tower")]
    return []


def _left_out(inputs: Inputs, found: Survey) -> list[tuple[str, str]]:
    first = inputs.data.train[0]
    seen = found.first_prompt + str(first.answer)
    texts = {
        name: cell
        for name, cell in first.columns.items()
        if isinstance(cell, str) and name in inputs.data.train.columns
    }
    unseen = [name for name, text in texts.items() if text.strip() not in seen and not text.endswith(str(first.answer))]
    return [("Not prompted", f"the first row's {some_of(unseen, 10)}")] if unseen else []


def _turns(recipe: Recipe, found: Survey) -> list[tuple[str, str]]:
    names, rows = ", ".join(tool.rpartition(":")[2] for tool in recipe.tools), []
    if recipe.tools and found.tool_format:
        rows.append(("Tools", f"{names}, through the chat template, in the {found.tool_format} format"))
    elif recipe.tools:
        rows.append(("Tools", f"{names}, explained in the prompt, as the chat template has no known format for calls"))
    if recipe.played:
        rows.append(("Agent" if recipe.agent else "Environment", recipe.played.name))
    return rows and [*rows, ("Turns", f"up to {recipe.turns.max}, with {recipe.turns.timeout:g} s for each call")]


def _amounts(inputs: Inputs, found: Survey) -> list[tuple[str, str]]:
    recipe, rollout, rounds = inputs.recipe, inputs.recipe.rollout, inputs.recipe.algorithm.method.rounds
    usable = len(inputs.data.train) - len(found.examined["train"].too_long)
    use = "evaluated" if inputs.data.trained_on else "held out"
    held_out = f"{len(inputs.data.eval):,} {use}" if inputs.data.eval else "none held out, so no evaluation"
    epochs = float(f"{recipe.steps * rollout.prompts / usable:.3g}")
    return [
        ("Data", f"{usable:,} prompts{' with images' * inputs.data.has_images}, {held_out}"),
        ("Steps", f"{recipe.steps:,}, which is {epochs:,g} epochs"),
        (
            "Each step",
            f"{rollout.prompts} prompts x {rollout.group} = {rollout.prompts * rollout.group:,} completions of up to "
            f"{rollout.max_new_tokens:,} tokens, {recipe.algorithm.updates} update(s)"
            + (f"\ndynamic sampling generates up to {rounds} times as many" if rounds > 1 else ""),
        ),
    ]


def _algorithm(recipe: Recipe) -> str:
    algorithm, method = recipe.algorithm, recipe.algorithm.method
    bounds = f"{'' if method.clipping == 'weight' else f'{1 - method.clip:g} '}to {1 + method.clip_high:g}"
    idle = "\nwith one update a step the ratio is always 1, so nothing is clipped" if algorithm.updates == 1 else ""
    return (
        f"{algorithm.name}: baseline {method.baseline}, scale {method.scale}, aggregation {method.aggregation}, "
        f"{method.ratio} ratio clipped {bounds}, kl {algorithm.kl:g}{idle}"
    )


def _hardware(plan: Plan) -> str:
    gpu, cluster, request = plan.hardware.gpu, plan.recipe.cluster, plan.request
    needed = f"{request.slots} {'GPU(s)' if plan.device == 'cuda' else 'CPU worker(s)'}"
    if cluster.is_local:
        found = f"{len(plan.hardware.gpu_ids)} x {gpu.name} with {size(gpu.free_bytes)} free" if gpu else "no GPU"
        return f"{needed} on this machine, which has {found} and {plan.hardware.cores} cores"
    nodes = f" on {nodes_needed(request)} node(s)" if cluster.gpus_per_node else ""
    segments = f" in segments of {cluster.segment_size}" if cluster.segment_size else ""
    if cluster.kind == "ray":
        return f"{needed}{nodes}{segments} of a Ray cluster, which `check` does not ask"
    source = "this job" if slurm.enclosing_job() else shlex.join(["sbatch", *slurm.sbatch_options(plan)])
    return f"{needed}{nodes}{segments}, from {source}"


def _trainer(plan: Plan) -> str:
    settings, obstacle = plan.recipe.trainer, plan.architecture.mixing.why_no_trees
    layout = f"plain sequences, not trees, as {obstacle}" if obstacle else "groups packed as trees"
    compiled = ", compiled layers" if plan.compiles_layers else ""
    workers = f" on {settings.workers} workers" if settings.workers > 1 else ""
    if settings.backend == "megatron" and settings.workers > 1:
        ways = {kind: getattr(settings.megatron, f"{kind}_parallel") for kind in ("tensor", "context", "pipeline")}
        split = " x ".join(f"{count} {kind}" for kind, count in (ways | {"data": settings.replicas}).items())
        experts = settings.megatron.expert_parallel
        workers += f" ({split}{f', experts over {experts}' if experts > 1 else ''})"
    is_known = plan.device == "cpu" or plan.recipe.cluster.is_local
    fit = f", {_in_words(plan.fit)}" if is_known else ""
    return f"{settings.backend}{workers} in {plan.dtype}{fit}, {layout}{compiled}"


def _in_words(fit: Fit) -> str:
    savings = (
        ", activation checkpointing" * fit.activation_checkpointing + ", optimizer offload" * fit.optimizer_offload
    )
    return f"{fit.microbatch_tokens:,} tokens a pass{savings}"


def _generator(plan: Plan) -> str:
    rollout = plan.recipe.rollout
    stale = ", with partial rollouts" * rollout.partial
    stale += f", up to {rollout.staleness} version(s) behind" * bool(rollout.staleness)
    if plan.shares_weights:
        return f"{plan.generator}, on the trainer's own weights, so a refit moves nothing{stale}"
    share = f", {plan.engine_memory_share:.0%} of the GPU while awake" if plan.engine_memory_share else ""
    need, where = plan.request.generator, "beside the trainer" if plan.request.colocated else "apart from the trainer"
    engines = f"{need.slots // need.group} engine(s) of {need.group} worker(s)"
    return f"{plan.generator}, {engines} {where}{stale}, refit through {plan.refit}{share}"


def _memory(plan: Plan) -> str:
    """Without a GPU here, for the cards that the recipe may be meant for."""
    if plan.device == "cuda" and plan.recipe.cluster.is_local and (gpu := plan.hardware.gpu):
        fits, estimate = fits_within(plan.workload, gpu.free_bytes), _estimate(plan.workload, plan.fit)
        if plan.fit in fits:
            return estimate
        outcome = f"the run may come down to {_in_words(fits[0])}" if fits else "the longest sequences may not fit"
        return f"{estimate}\nthat is too much for this GPU, so {outcome}"
    workload = replace(plan.workload, dtype="bfloat16") if plan.recipe.model.dtype == "auto" else plan.workload
    lines: dict[Fit, str] = {}
    for card in _USUAL_CARDS:
        if not (fits := fits_within(workload, card * GB)):
            return "\n".join([*lines.values(), f"does not fit in {card} GB"])
        lines[fits[0]] = f"fits in {card} GB with {_in_words(fits[0])}: {_estimate(workload, fits[0])}"
    return "\n".join(lines.values())


def _estimate(workload: Workload, fit: Fit) -> str:
    memory = workload.memory(fit)
    return f"about {size(memory.peak)} a GPU in training, {size(memory.activations)} of it for activations"


def _trial(trial: Trial) -> str:
    place = trial.origin.rpartition("/")[2]
    return f"{place}, reply {_ends(trial.reply, _SHOWN_OF_A_REPLY)!r}: {scores(trial.score)}"


def _ends(text: str, characters: int) -> str:
    return text if len(text) <= characters else f"{text[: characters // 2]} […] {text[-characters // 2 :]}"


def _count(parameters: int) -> str:
    return f"{parameters / 1e9:.3g} billion" if parameters >= 1e9 else f"{parameters / 1e6:.3g} million"
