"""The model card. It is built from a list of what may be shown, so no path or private data can slip in."""

from typing import Any

from checkpoints.store import Manifest
from grpo.recipe_files import dump_recipe

_SHOWN = {"steps", "seed", "skip_steps", "rollout", "algorithm", "optimizer"}


def trained_card(manifest: Manifest, *, adapter: bool = False, sees_images: bool = False) -> str:
    recipe, model = manifest.recipe, manifest.model
    base = model.name if model.commit else None
    trained = recipe.model.model_dump(include={"lora", "freeze_vision"}, exclude_defaults=True)
    settings: dict[str, Any] = {"model": trained} if trained else {}
    settings |= {"rewards": [{"name": reward.label, "weight": reward.weight} for reward in recipe.rewards]}
    text = _opening(base, "peft" if adapter else "transformers", sees_images)
    text += f", trained with {recipe.algorithm.name.upper()} by grpoflow up to step {manifest.step}.\n"
    if recipe.model.lora:
        text += "This is its LoRA adapter.\n" if adapter else "Its LoRA adapter is merged into the weights.\n"
    if model.commit:
        text += f"The base model was at commit `{model.commit}`, and its licence applies.\n"
    if manifest.evaluations:
        rows = "".join(f"| {step} | {reward:.4g} |\n" for step, reward in sorted(manifest.evaluations.items()))
        text += f"\n## Evaluation\n\nOn held-out prompts.\n\n| Step | Mean reward |\n|---|---|\n{rows}"
    return f"{text}\n## Recipe\n\n```yaml\n{dump_recipe(settings | recipe.model_dump(include=_SHOWN))}```\n"


def converted_card(base: str | None, origin: str) -> str:
    return f"{_opening(base)}, converted by grpoflow from {origin}.\n"


def _opening(base: str | None, library: str = "transformers", sees_images: bool = False) -> str:
    task = "image-text-to-text" if sees_images else "text-generation"
    header = {"library_name": library, "pipeline_tag": task, "tags": ["grpoflow"]}
    header |= {"base_model": base} if base else {}
    what = f"[{base}](https://huggingface.co/{base})" if base else "A language model"
    return f"---\n{dump_recipe(header)}---\n\n{what}"
