"""Puts a recipe's validation errors in the user's terms."""

import reprlib
from collections.abc import Iterator
from itertools import pairwise, product
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from grpo.config.recipe import Recipe
from grpo.config.redaction import may_hold_secrets, redacted
from grpo.data.set_settings import UNION_TAGS
from grpo.errors import suggestion

_MAX_SHOWN = 10
_SETS_KEYS = ("data.train.", "data.eval.")
# What other trainers call a setting, where that is too far from our name for a guess by spelling.
_OTHER_TRAINERS = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_generations": "group",
    "max_completion_length": "max_new_tokens",
    "output_dir": "output",
    "gradient_checkpointing": "activation_checkpointing",
    "beta": "kl",
    "num_iterations": "passes",
    "ppo_epochs": "passes",
    "entropy_coef": "entropy_bonus",
    "entropy_coeff": "entropy_bonus",
    "kl_loss_coef": "kl",
    "epsilon": "clip",
    "epsilon_high": "clip_high",
    "clip_ratio": "clip",
    "clip_ratio_high": "clip_high",
    "scale_rewards": "scale",
    "loss_agg_mode": "aggregation",
    "max_prompt_length": "max_prompt_tokens",
    "max_response_length": "max_new_tokens",
    "chat_template_kwargs": "chat_template_args",
    "prompt_key": "prompt_column",
    "reward_funcs": "rewards",
    "split": "train_split",
    "config": "subset",
}


def recipe_fields(model: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every section and setting by dotted key."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for section in _sections_in(field.annotation):
            yield from recipe_fields(section, f"{prefix}{name}.")


def _sections_in(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for member in get_args(annotation):
        yield from _sections_in(member)


def explain(error: ValidationError, root: type[BaseModel] = Recipe) -> str:
    # An unknown key comes first, as it is often why another one is missing.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    lines = [_sentence(problem, root) + _which(problem) for problem in problems[:_MAX_SHOWN]]
    return lines[0] if len(lines) == 1 else "\n  ".join(["", *lines])


def _which(problem: ErrorDetails) -> str:
    """Names the suite's case or the data set that has the problem, if any."""
    for (before, number), kind in product(pairwise(problem["loc"]), ("cases", "<sets>")):
        if before == kind and isinstance(number, int):
            return f" That is in {'case' if kind == 'cases' else 'set'} {number + 1}."
    return ""


def _sentence(problem: ErrorDetails, root: type[BaseModel]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part not in UNION_TAGS)
    place = tuple(key.split("."))
    given = (
        "what it is"
        if may_hold_secrets(place) or "args" in repr(problem["input"])
        else reprlib.repr(redacted(problem["input"], place))
    )
    match problem["type"]:
        case "extra_forbidden":
            return f"`{key}` is not a setting.{_nearest(key, root)}"
        case "missing":
            return f"`{key}` is required."
        case "model_type":
            return f"`{key}` is a section with the keys {', '.join(_keys_in(key, root))}, and not {given}."
        case "value_error":
            return (f"In `{key}`: " if key else "") + f"{problem['ctx']['error']}."
        case _:
            return f"`{key}` {problem['msg'].removeprefix('Input ')}, and not {given}."


def _keys_in(section: str, root: type[BaseModel]) -> list[str]:
    parts = (key.rpartition(".") for key, _ in recipe_fields(root))
    return [name for parent, _, name in parts if parent == section]


def _nearest(key: str, root: type[BaseModel]) -> str:
    section, _, name = key.rpartition(".")
    everywhere = [known for known, _ in recipe_fields(root) if not known.startswith(_SETS_KEYS)]
    if f"{section}.".startswith(_SETS_KEYS) and (near := suggestion(name, _keys_in(section, root))):
        return near
    name = _OTHER_TRAINERS.get(name, name)
    if elsewhere := [known for known in everywhere if known.endswith(f".{name}") or known == name]:
        return f" Did you mean `{elsewhere[0]}`?"
    siblings = _keys_in(section, root) + ([] if section else ["extends"])
    if near := suggestion(name, siblings):
        return near.replace("`", f"`{section}.", 1) if section else near
    return f" The keys here are {', '.join(siblings)}."
