"""Loads a reward function and reads its signature. This runs in each reward process, so it imports little."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from grpo.config.user_code import Definition, find, without_secrets
from grpo.errors import BadInput, SandboxUnavailable, suggestion

Style = Literal["own", "verl", "trl", "verl batch"]

# The first of these parameters that a function has tells whose convention it follows.
_STYLES: dict[str, Style] = {
    "completion": "own",
    "solution_str": "verl",
    "solution_strs": "verl batch",
    "completions": "trl",
    "completion_ids": "trl",
    "prompts": "trl",
}


@dataclass(frozen=True)
class Signature:
    style: Style
    names: frozenset[str]
    required: frozenset[str]
    takes_all: bool
    is_async: bool
    annotated_form: Literal["text", "messages"] | None
    """What the type annotation of `completions` asks for."""
    longest_seconds: float = 0.0
    """How long a built-in function may take, if it says."""
    holds_a_model: bool = False
    """It takes too much memory to be loaded in every reward process."""

    @property
    def takes_groups(self) -> bool:
        return self.style in ("trl", "verl batch")


def load(definition: Definition) -> tuple[Callable[..., Any], Signature]:
    """The function, with its `args` bound."""
    function, args, label = find(definition), definition.arguments, definition.label
    signature = _signature(function, label)
    for name in args:
        if name not in signature.names and not signature.takes_all:
            raise BadInput(f"The reward `{label}` takes no `{name}`.{suggestion(name, signature.names)}")
    if inspect.isclass(function) or not (signature.names & _STYLES.keys() or signature.takes_all):
        function, args = _made_by(function, signature, definition), {}
        signature = _signature(function, label)
        if not (signature.names & _STYLES.keys() or signature.takes_all):
            raise _cannot_see(label)
    unbound = replace(signature, names=signature.names.difference(args), required=signature.required.difference(args))
    return functools.partial(function, **args), unbound


def _made_by(factory: Callable[..., Any], signature: Signature, definition: Definition) -> Callable[..., Any]:
    """Calls a factory: a class, or a function with no completion parameter, that returns the reward function."""
    if missing := signature.required - definition.args.keys():
        raise _cannot_see(definition.label, f" If it makes the reward function, give `{min(missing)}` in `args`.")
    try:
        made: Callable[..., Any] = factory(**definition.arguments)
    except SandboxUnavailable:
        raise
    except Exception as error:
        cause = without_secrets(str(error)).partition("\n")[0]
        raise BadInput(f"The reward `{definition.label}` refuses its `args`: {type(error).__name__}: {cause}") from None
    if not callable(made):
        raise _cannot_see(definition.label)
    return made


def _cannot_see(label: str, advice: str = "") -> BadInput:
    return BadInput(
        f"The reward `{label}` has no parameter `completion`, `completions` or `solution_str`, "
        f"so it cannot see the reply.{advice}"
    )


def _signature(function: Callable[..., Any], label: str) -> Signature:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A built-in without a signature.
        raise _cannot_see(label) from None
    named = [p for p in parameters.values() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    annotation = str(parameters["completions"].annotation) if "completions" in parameters else ""
    wants_text, wants_messages = (re.search(form, annotation, re.I) for form in (r"(?<!\[)\[str\]", r"dict|\[list"))
    return Signature(
        style=next((style for name, style in _STYLES.items() if name in parameters), "own"),
        names=frozenset(p.name for p in named),
        required=frozenset(p.name for p in named if p.default is p.empty),
        takes_all=any(p.kind is p.VAR_KEYWORD for p in parameters.values()),
        is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        annotated_form=None if bool(wants_text) == bool(wants_messages) else "text" if wants_text else "messages",
        longest_seconds=getattr(function, "longest_seconds", 0.0),
        holds_a_model=getattr(function, "holds_a_model", False),
    )
