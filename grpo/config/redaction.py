"""Keeps a recipe's secrets out of all that is stored or shown, and reads those that it leaves to the environment."""

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from grpo.errors import BadInput

Value = TypeVar("Value")
KeyPath = tuple[str, ...]
"""The path of keys to a value. List indices are left out, even if they were written as keys."""

HIDDEN = "[hidden]"
_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)\}")
_PASSED_ON = (("cluster", "env"), ("rewards", "args"), ("environment", "args"), ("agent", "args"))
_MLFLOW_URI = ("track", "mlflow", "uri")

_EVERYTHING = re.compile(r".+", re.DOTALL)
_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_LOGIN_AND_QUERY = re.compile(r"(?<=://)(?!/).+(?=@)|(?<=\?).+")
_LOGIN_AND_EXPORTS = re.compile(rf"{_LOGIN.pattern}|(?<=^--export=).+=.+|(?<=^--container-env=).+=.+")
_NAME_OF_A_KEY = re.compile(r"(^|[_-])(token|(api)?key|secret|password|authorization)$", re.IGNORECASE)
# Hiding a shorter text wherever it stands would garble messages, and no key is that short.
_SHORTEST_SECRET = 8
_LEAST_NUMERIC_KEY = 10**9


def redacted(tree: Value, place: KeyPath = ()) -> Value:
    """`tree`, whose key path is `place`, with possible secrets hidden. `${env:NAME}` references are kept."""

    def hide(place: KeyPath, text: str) -> str:
        return _secret_parts(place).sub(lambda part: part[0] if _REFERENCE.fullmatch(part[0]) else HIDDEN, text)

    return _mapped(tree, hide, place)


def secrets_in(tree: object, *, only_keys: bool = False) -> tuple[str, ...]:
    """What `scrubbed` must look for in messages: the settings' secrets, and the values of the variables they name.

    With `only_keys`, a text counts only if its name says that it is one, and not just because it could be.
    """
    found: set[str] = set()

    def collect(place: KeyPath, text: str) -> str:
        pattern = _LOGIN if only_keys and not _NAME_OF_A_KEY.search(place[-1]) else _secret_parts(place)
        parts = [*pattern.findall(text), *(os.environ.get(name, "") for name in _REFERENCE.findall(text))]
        logins = [login for part in parts for login in _LOGIN_AND_QUERY.findall(part)]
        # A library may quote the password of a login, or the token after `Bearer`, by itself.
        found.update(parts, logins, (re.split(r":|^Bearer ", part, maxsplit=1)[-1] for part in (*parts, *logins)))
        return text

    _mapped(tree, collect)
    secrets = (text for text in found if len(text) >= _SHORTEST_SECRET and text != HIDDEN)
    return tuple(sorted((t for t in secrets if not (_is_path(t) or _REFERENCE.search(t))), key=len, reverse=True))


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """Fit to be shown and stored: without the secrets, and without lone surrogates, which UTF-8 cannot hold."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return text.encode(errors="backslashreplace").decode()


def resolved(value: Value) -> Value:
    """With each `${env:NAME}` replaced by that variable of this process."""

    def variable(reference: re.Match[str]) -> str:
        if not os.environ.get(reference[1]):
            raise BadInput(f"The recipe names the environment variable {reference[1]}, which is not set.")
        return os.environ[reference[1]]

    return _mapped(value, lambda _, text: _REFERENCE.sub(variable, text))


def names_a_variable(text: str) -> bool:
    return bool(_REFERENCE.search(text))


def may_hold_secrets(place: KeyPath) -> bool:
    return _is_passed_on(place) or place == _MLFLOW_URI


def require_usable_references(tree: object) -> None:
    def check(place: KeyPath, text: str) -> str:
        key = ".".join(place)
        if may_hold_secrets(place) and HIDDEN in text:
            raise BadInput(f"`{key}` is {HIDDEN}, as in a report or run.json. The run's recipe.yaml has its value.")
        if names_a_variable(text) and not may_hold_secrets(place):
            raise BadInput(
                f"`{key}` cannot name an environment variable. "
                "Only `cluster.env`, `track.mlflow.uri` and the `args` of rewards, the agent and the environment can."
            )
        return text

    _mapped(tree, check)


def _is_passed_on(place: KeyPath) -> bool:
    """A data set has rewards and an environment of its own. In an override, its name comes before them."""
    return any(place[at : at + 2] in _PASSED_ON for at in ((2, 3) if place[:1] == ("data",) else (0,)))


def _secret_parts(place: KeyPath) -> re.Pattern[str]:
    if _is_passed_on(place) or (place[:2] == ("generator", "vllm") and _NAME_OF_A_KEY.search(place[-1])):
        return _EVERYTHING
    if place[:2] == ("cluster", "slurm"):
        return _LOGIN_AND_EXPORTS
    return _LOGIN_AND_QUERY if place == _MLFLOW_URI else _LOGIN


def _is_path(text: str) -> bool:
    """An existing path, such as the value of HF_HOME, is no secret, and messages need to show it."""
    return text.startswith("/") and os.path.exists(text)  # noqa: PTH110 (Path's raises on a name that is too long)


def _mapped(value: Value, change: Callable[[KeyPath, str], str], place: KeyPath = ()) -> Value:
    result: Any = value
    if isinstance(value, dict):
        result = {
            key: _mapped(item, change, (*place, *[str(key)] * (not str(key).isdecimal())))
            for key, item in value.items()
        }
    elif isinstance(value, list):
        result = [_mapped(item, change, place) for item in value]
    elif isinstance(value, str):
        result = change(place, value)
    elif isinstance(value, int) and value >= _LEAST_NUMERIC_KEY and change(place, str(value)) == HIDDEN:
        result = HIDDEN
    return result
