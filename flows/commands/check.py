import shlex
from collections.abc import Iterator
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
from grpo.rewards.settings import Reward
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
        ("Algorithm", _algorithm(settings) if settings.steps else ""),
        ("Hardware", _hardware(plan)),
        ("Trainer", _trainer(plan) if settings.steps else "none"),
        ("Generator", _generator(plan) if plan.engines else "none"),
        ("Teacher", _teacher(plan)),
        ("GPU memory", _memory(plan) if settings.steps else ""),
        ("Disk space", f"up to {size(space.peak)} ({size(space.checkpoint)} a checkpoint), of {size(space.available)}"),
        (
            "Run folder",
            settings.output + (f", which holds a {earlier.state} run at step {earlier.step}" if earlier else ""),
        ),
        ("Rewards", _rewards(settings.rewards)),
        ("Tried on", "\n".join(map(_trial, found.trials))),
        *_left_out(inputs, found),
        ("Stops at", some_of([token or f"id {at}" for at, token in found.stop_tokens.items()], 8) or "no token"),
        *(
            ("First prompt", f"of {one.split}/{one.name}:\n" * bool(one.name) + _ends(text, _SHOWN_CHARACTERS).rstrip())
            for one, text in found.first_prompts.items()
        ),
    ]
    say(*table([row for row in rows if row[1]]), *input_warnings(inputs, found), *found.failed_trials)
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


def _left_out(inputs: Inputs, found: Survey) -> Iterator[tuple[str, str]]:
    for data in inputs.distinct_sets:
        first = data[0]
        seen = found.first_prompts[data.id] + str(first.answer)
        texts = {name: cell for name, cell in first.columns.items() if isinstance(cell, str) and name in data.columns}
        if unseen := [
            name for name, text in texts.items() if text.strip() not in seen and not text.endswith(str(first.answer))
        ]:
            yield "Not prompted", f"the first row's {some_of(unseen, 10)}" + f" in {data.id.name}" * bool(data.id.name)


def _turns(recipe: Recipe, found: Survey) -> list[tuple[str, str]]:
    names, rows = ", ".join({tool.rpartition(":")[2]: None for one in recipe.sets for tool in one.tools}), []
    if names and found.tool_format:
        rows.append(("Tools", f"{names}, through the chat template, in the {found.tool_format} format"))
    elif names:
        rows.append(("Tools", f"{names}, explained in the prompt, as the chat template has no known format for calls"))
    rows += [("Agent", recipe.agent.name)] if recipe.agent else []
    rows += [("Environment", name) for name in {one.environment.name: None for one in recipe.sets if one.environment}]
    return rows and [*rows, ("Turns", f"up to {recipe.turns.max}, with {recipe.turns.timeout:g} s for each call")]


def _amounts(inputs: Inputs, found: Survey) -> list[tuple[str, str]]:
    recipe, rollout, algorithm = inputs.recipe, inputs.recipe.rollout, inputs.recipe.algorithm
    use = "evaluated" if inputs.data.trained_on else "held out"
    held_out = f"{len(inputs.data.eval):,} {use}" if inputs.data.eval else "none held out, so no evaluation"
    if not recipe.steps:
        return [("Data", f"{held_out}, with {recipe.evaluate.samples} sample(s) each"), *_sets(inputs)]
    usable = len(inputs.data.train) - len(found.examined["train"].too_long)
    batch = (
        f"{rollout.prompts} conversations"
        if algorithm.is_supervised
        else f"{rollout.prompts} prompts x {rollout.group} = {rollout.prompts * rollout.group:,} completions of up to "
        f"{rollout.max_new_tokens:,} tokens"
    )
    rounds, epochs = algorithm.method.rounds, _epochs(recipe.steps * rollout.prompts, usable)
    return [
        ("Data", f"{usable:,} prompts{' with images' * inputs.data.has_images}, {held_out}"),
        *_sets(inputs),
        ("Steps", f"{recipe.steps:,}" + f", which is {epochs}" * (len(inputs.data.train.sets) == 1)),
        (
            "Each step",
            f"{batch}, {algorithm.optimizer_steps} update(s)"
            + (f"\ndynamic sampling generates up to {rounds} times as many" if rounds > 1 else ""),
        ),
    ]


def _sets(inputs: Inputs) -> Iterator[tuple[str, str]]:
    recipe, settings = inputs.recipe, {one.id: one for one in inputs.recipe.sets}
    whole = sum(one.weight for one in recipe.sets_of("train"))
    for data in (data for mixture in inputs.used_splits.values() for data in mixture.sets if data.id.name):
        share, rewards = settings[data.id].weight / whole if whole else 0, _rewards(settings[data.id].rewards)
        use = f"{share:.0%} of a step, {_epochs(share * recipe.steps * recipe.rollout.prompts, len(data))}"
        details = [f"{len(data):,} rows", use if data.id.split == "train" else "", rewards and f"scored by {rewards}"]
        yield "Set", f"{data.id.split}/{data.id.name}: {', '.join(filter(None, details))}"


def _epochs(drawn: float, rows: int) -> str:
    return f"{float(f'{drawn / rows:.3g}'):,g} epochs"


def _rewards(rewards: list[Reward]) -> str:
    return ", ".join(reward.label + (f" x {reward.weight:g}" if reward.weight != 1 else "") for reward in rewards)


def _algorithm(recipe: Recipe) -> str:
    algorithm, method = recipe.algorithm, recipe.algorithm.method
    bounds = f"{'' if method.clipping == 'weight' else f'{1 - method.clip:g} '}to {1 + method.clip_high:g}"
    is_rl, has_rewards = not algorithm.is_supervised, any(one.rewards for one in recipe.sets_of("train"))
    parts = [
        f"advantage {algorithm.advantage}"
        if algorithm.advantage
        else has_rewards * f"baseline {method.baseline}, scale {method.scale}",
        f"aggregation {method.aggregation}",
        f"loss {algorithm.loss}" if algorithm.loss else is_rl * f"{method.ratio} ratio clipped {bounds}",
        is_rl * f"kl {algorithm.kl:g}",
        bool(algorithm.entropy_bonus) * f"entropy bonus {algorithm.entropy_bonus:g}",
        bool(recipe.teacher and has_rewards) * f"rewards x {algorithm.reward_weight:g}",
        bool(recipe.teacher) * f"teacher x {algorithm.teacher_weight:g}",
    ]
    is_idle = is_rl and algorithm.optimizer_steps == 1 and not algorithm.loss
    idle = "\nwith one update a step the ratio is always 1, so nothing is clipped" * is_idle
    return f"{algorithm.name}: {', '.join(filter(None, parts))}{idle}"


def _teacher(plan: Plan) -> str:
    if not (plan.teacher and (settings := plan.recipe.teacher)):
        return ""
    where = "beside the trainer" if settings.colocated else f"on {plan.request.teacher} worker(s) of its own"
    return f"{settings.name}: {plan.teacher.name}, {_count(plan.teacher.parameters)} parameters, {where}"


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
    if not plan.recipe.steps:
        return f"{plan.generator}, {engines}, in {plan.dtype}"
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
