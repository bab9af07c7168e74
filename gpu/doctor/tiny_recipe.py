"""The doctor's recipe: the user's cluster, backends and parallelism, with a tiny model and made-up prompts."""

from pathlib import Path

from grpo.config.recipe import Recipe

# A prompt fills one of flex attention's blocks of 128 tokens, and its completions lie in the next.
PROMPT_TOKENS, NEW_TOKENS, GROUP = 132, 24, 4
# Kept small: on a GPU, every 128 tokens add one more padded length to compile.
_MICROBATCH_TOKENS = 256
# Megatron settings that are left out, because they refer to layers that the tiny model may lack.
_OF_THE_MODEL = {"overrides", "gdn_kernel_backend", "freeze_router"}


def tiny_recipe(recipe: Recipe, scratch: Path) -> Recipe:
    trainer = recipe.trainer.model_dump(exclude={"megatron": _OF_THE_MODEL})
    return Recipe.model_validate(
        {
            "model": {"name": str(scratch / "model"), "dtype": recipe.model.dtype},
            "data": {"train": "builtin:ages/train"},
            "rewards": [{"name": "exact"}],
            "output": str(scratch / "run"),
            "rollout": {"prompts": _prompts(recipe), "group": GROUP, "max_new_tokens": NEW_TOKENS},
            # The simplest loss, which reference.py reimplements. The doctor checks the log-probability gap itself.
            "algorithm": {"scale": "none", "aggregation": "token", "importance_cap": None, "max_logprob_gap": 1e9},
            # One update has to move the model much further than bfloat16 rounds it.
            "optimizer": {"lr": 3e-3, "max_grad_norm": None},
            "trainer": trainer | {"microbatch_tokens": _MICROBATCH_TOKENS},
            # vLLM captures a CUDA graph for every few rows of its largest batch.
            "generator": recipe.generator.model_dump() | {"max_batch": 2 * GROUP},
            "cluster": recipe.cluster.model_dump() | {"scorers": 1},
            "recovery": {"silence_seconds": recipe.recovery.silence_seconds},
        }
    )


def with_workers(recipe: Recipe, workers: int, engines: int | None) -> Recipe:
    tree = recipe.model_dump()
    tree["trainer"]["workers"], tree["generator"]["workers"] = workers, engines
    tree["rollout"]["prompts"] = _prompts(Recipe.model_validate(tree))
    return Recipe.model_validate(tree)


def _prompts(recipe: Recipe) -> int:
    """Enough to give work to every trainer and every engine."""
    return max(recipe.trainer.workers, recipe.generator.workers or 1, 4)
