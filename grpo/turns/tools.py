"""A plain typed function as a tool: its schema for the model, and its call."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from grpo.errors import BadInput, EnvironmentFailed


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not (inspect.isfunction(function) or inspect.ismethod(function)):
            raise BadInput(f"The tool `{name}` must be a function. For state that lasts, use an `environment`.")
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise BadInput(f"The tool `{name}` has the parameter `{parameter}`, which a model cannot name.")
            if parameter.annotation is parameter.empty:
                raise BadInput(f"The parameter `{parameter.name}` of the tool `{name}` needs a type annotation.")
        typed: Any = function
        try:
            parameters = TypeAdapter(typed).json_schema(schema_generator=_Untitled)
            self._function = validate_call(function)
        except Exception as error:  # pydantic's own, or a name in an annotation that is not defined.
            cause = str(error).partition("\n")[0].partition(" Set `")[0]
            raise BadInput(f"The types of the tool `{name}` have no JSON schema: {cause}") from None
        summary, described = _docstring(inspect.getdoc(function) or "")
        for key in described.keys() & parameters["properties"].keys():
            parameters["properties"][key].setdefault("description", described[key])
        parameters.pop("additionalProperties", None)
        self.schema: dict[str, Any] = {
            "name": name,
            "description": summary,
            "parameters": {"type": "object"} | parameters,
        }

    def __call__(self, arguments: dict[str, Any]) -> Any:
        return self._function(**arguments)


def as_observation(result: Any, giver: str) -> str:
    def text_of(value: Any) -> str:
        if isinstance(value, bytes) or re.search(r" at 0x[0-9A-Fa-f]+>", text := str(value)):
            raise EnvironmentFailed(f"{giver} returned {value!r:.80}. An observation must be text, numbers or JSON.")
        return text

    if isinstance(result, dict | list | tuple):
        return json.dumps(result, ensure_ascii=False, default=text_of, skipkeys=True)
    return result if isinstance(result, str) else text_of(result)


def error_text(error: BaseException) -> str:
    """For the model, which has no use for a traceback or a link."""
    if isinstance(error, ValidationError):
        return "; ".join(f"{'.'.join(map(str, flaw['loc']))}: {flaw['msg']}" for flaw in error.errors())
    return f"{type(error).__name__}: {error}"


def _docstring(text: str) -> tuple[str, dict[str, str]]:
    """The text without its `Args:` section, and that section's entries."""
    section = re.search(r"^(?:Args|Arguments):[ \t]*\n(([ \t]+).*(?:\n(?:[ \t].*)?)*)", text, re.MULTILINE)
    if not section:
        return text, {}
    _, *pieces = re.split(rf"^{section[2]}(\w+)(?: \(.*?\))?:", section[1], flags=re.MULTILINE)
    entries = {name: " ".join(words.split()) for name, words in zip(pieces[::2], pieces[1::2], strict=True)}
    return text.replace(section[0], "").strip(), entries
