"""The model card. It is built from a list of what may be shown, so no path or private data can slip in."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from checkpoints.base_model import as_code
from checkpoints.model_config import auto_class, read_config
from checkpoints.publishing.lineage import lineage_of
from checkpoints.publishing.usage import usage_example
from checkpoints.store import Manifest
from grpo.algorithm.evaluations import Evaluation, percent
from grpo.algorithm.results_table import results_table
from grpo.config.recipe_files import dump_recipe
from grpo.data.images.families import family_of

_SHOWN = {"steps", "seed", "skip_steps", "rollout", "algorithm", "optimizer", "evaluate"}


def trained_card(manifest: Manifest, files: Path, *, adapter: bool = False) -> str:
    """`files` has the model's config."""
    sees_images, kind = (
        family_of(files) is not None,
        auto_class(read_config(files)).__name__.removeprefix("AutoModelFor"),
    )
    recipe, model = manifest.recipe, (adapter and manifest.model.adapts) or manifest.model
    own, parent, *ancestors = lineage_of(manifest)
    text = _header(model.name if model.commit else None, "peft" if adapter else "transformers", sees_images)
    method = {"distill": "on-policy distillation"}.get(recipe.algorithm.name, recipe.algorithm.name.upper())
    text += f"This is {own}, trained with {method} by grpoflow. Its parent is {parent}"
    text += "".join(f", which came from {ancestor}" for ancestor in ancestors) + ".\n"
    if manifest.teacher:
        text += f"Its teacher was {manifest.teacher.ancestry[0]}.\n"
    if adapter:
        text += f"This is its LoRA adapter{', joined with the one that it started from' * (model != manifest.model)}.\n"
    elif recipe.model.lora:
        text += "Its LoRA adapter is merged into the weights.\n"
    text += "The base model's licence applies.\n"
    example = _fenced(usage_example(manifest, adapter=adapter, sees_images=sees_images, kind=kind), "python")
    sections = {"Usage": [*_prompting(manifest), example, *_serving(manifest, adapter)]}
    if evaluations := [one for one in manifest.history if one.reward is not None]:
        sections["Evaluation"] = [*_evaluation(evaluations, is_a_later_stage=len(ancestors) > 0)]
    elif manifest.evaluations:  # Of format 1, which does not say on what prompts, or how many were scored.
        rows = [f"| {step} | {reward:.4g} |" for step, reward in sorted(manifest.evaluations.items())]
        sections["Evaluation"] = ["\n".join(["| Step | Mean reward |", "|---|---|", *rows])]
    if (last := manifest.history[-1:]) and (last[0].is_detailed or last[0].measure == "loss"):
        heading, *results = (f"| {' | '.join(row)} |" for row in results_table(last[0]))
        table = "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *results])
        sections.setdefault("Evaluation", []).extend(
            [f"At step {last[0].step}, with standard errors over prompts:", table]
        )
    sections["Recipe"] = [*_recipe(manifest)]
    return text + "".join(f"\n## {title}\n\n" + "\n\n".join(parts) + "\n" for title, parts in sections.items())


def converted_card(base: str | None, origin: str) -> str:
    what = f"[{base}](https://huggingface.co/{base})" if base else "A language model"
    return f"{_header(base)}{what}, converted by grpoflow from {origin}.\n"


def _header(base: str | None, library: str = "transformers", sees_images: bool = False) -> str:
    task = "image-text-to-text" if sees_images else "text-generation"
    header = {"library_name": library, "pipeline_tag": task, "tags": ["grpoflow"]}
    return f"---\n{dump_recipe(header | ({'base_model': base} if base else {}))}---\n\n"


def _prompting(manifest: Manifest) -> Iterator[str]:
    recipe = manifest.recipe
    yield "The model may show nothing of what it has learned unless it is prompted as in training."
    sets = recipe.sets_of("train")
    if manifest.system_prompt:
        yield f"The system prompt:\n\n{_fenced(manifest.system_prompt, 'text')}"
    for one in sets:
        where, reading = f" in the set {as_code(one.id.name)}" if one.id.name else "", one.reading
        if reading["system_prompt"] and not manifest.system_prompt:
            yield f"The system prompt{where}:\n\n{_fenced(reading['system_prompt'], 'text')}"
        if reading["template"]:
            yield f"The Jinja template of the user's message{where}:\n\n{_fenced(reading['template'], 'jinja')}"
        if one.tools:
            names = ", ".join(as_code(tool.rpartition(":")[2]) for tool in one.tools)
            yield f"It was offered these tools{where}, which the example leaves out: {names}."
        if one.environment:
            name = as_code(one.environment.name.rpartition(":")[2])
            yield f"It played the environment {name}{where}, whose first observation followed the prompt."
    if len(sets) > 1:
        yield f"The example prompts as the set {as_code(str(sets[0].id.name))} did."
    if not manifest.uses_chat_template:
        yield "Prompts were plain text, without a chat template."
    if recipe.agent:
        name = as_code(recipe.agent.name.rpartition(":")[2])
        yield f"It was trained inside the agent {name}, which wrote its prompts."


def _serving(manifest: Manifest, adapter: bool) -> Iterator[str]:
    if manifest.dtype != "bfloat16" and not adapter:
        yield (
            "Load the weights in the dtype that they are stored in. A cast from float32 to 16 bits, which vLLM makes "
            "unless it gets `--dtype float32`, can round most of the training away. "
            "`grpoflow publish --dtype bfloat16` narrows them without that loss."
        )


def _evaluation(evaluations: list[Evaluation], *, is_a_later_stage: bool) -> Iterator[str]:
    held_out = (
        "On prompts held out of this run. Its parent may have seen them."
        if is_a_later_stage
        else "On held-out prompts."
    )
    for at, (_, members) in enumerate(groupby(evaluations, lambda one: (one.series, one.trained_on))):
        series = list(members)
        if at:
            yield "Here the rewards, the data or the settings changed. What follows cannot be compared with the above."
        share = series[0].trained_on
        if share == 1:
            yield "On prompts that the model was trained on."
        else:
            yield f"On prompts of which {percent(share)} were also trained on." if share else held_out
        rows = [f"| {one.step} | {one.reward:.4g} | {_scored(one)} |" for one in series]
        yield "\n".join(["| Step | Mean reward | Completions scored |", "|---|---|---|", *rows])


def _scored(one: Evaluation) -> str:
    partly = [(label, share) for label, share in one.unscored_by_reward.items() if share > one.unscored]
    return ", ".join([percent(1 - one.unscored), *(f"{percent(1 - share)} by {label}" for label, share in partly)])


def _recipe(manifest: Manifest) -> Iterator[str]:
    recipe = manifest.recipe
    trained = recipe.model.model_dump(include={"lora", "freeze_vision"}, exclude_defaults=True)
    settings: dict[str, Any] = {"model": trained} if trained else {}
    for one in recipe.sets_of("train"):
        own = {"rewards": [{"name": reward.label, "weight": reward.weight} for reward in one.rewards]}
        if one.id.name:
            settings.setdefault("data", {"train": []})["train"].append(
                {"name": one.id.name, "weight": one.weight, **own}
            )
        else:
            settings |= own
    settings |= recipe.model_dump(include=_SHOWN)
    for key in (key for key in ("advantage", "loss") if settings["algorithm"][key]):
        settings["algorithm"][key] = settings["algorithm"][key].rpartition(":")[2]
    if manifest.changed:
        yield f"These are the latest settings. Earlier steps had other {', '.join(map(as_code, manifest.changed))}."
    yield _fenced(dump_recipe(settings).rstrip(), "yaml")


def _fenced(text: str, language: str) -> str:
    """In more backticks than the text itself has in a row."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
