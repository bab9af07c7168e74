"""Finds the prompt, the images and the reference answer in a row, whichever of the usual shapes it has."""

import functools
import json
import random
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta, pass_context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from grpo.data.images.families import TAKING_IMAGES
from grpo.data.images.references import MAX_IMAGES, Reference, references_in
from grpo.data.messages import as_messages, image_parts, parsed, with_plain_calls
from grpo.data.problems import Messages, Problem, Row
from grpo.errors import BadInput, some_of

_PROMPTS = ("prompt", "question", "problem", "messages", "input", "conversations")
_ANSWERS = ("answer", "reward_model.ground_truth", "ground_truth", "solution", "output")
_REPLIES = ("completion", "response", "output", "solution", "answer")
IMAGES = ("image", "images")
_OPTIONS = r"(answer_?)?(choices|options)|endings|(option|choice|answer|ending|op)_?[a01]"
# For each prompt column, other columns that may hold part of the question. A `prompt` usually includes its context.
_PARTS_OF_A_QUESTION = dict.fromkeys(
    ("question", "problem"),
    re.compile(
        rf"(?i:{_OPTIONS}|(body|context|passage|paragraph|document|story|article|premise|table|input)s?"
        r"|instruction|text|(pre|post)_text|question_stem)|A"
    ),
) | {"prompt": re.compile(_OPTIONS, re.IGNORECASE)}
_RESULT = re.compile(r"[^#\n]+")
_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
# The same row must give the same prompt in every run.
_JINJA.filters["random"] = pass_context(lambda row, items: row["_random"].choice(items))
del _JINJA.globals["lipsum"]


@dataclass(frozen=True)
class Shape:
    prompt_column: str | None = None
    answer_column: str | None = None
    template: str | None = None
    system_prompt: str | None = None
    image_column: str | Literal[False] | None = False
    """None for the usual names."""
    is_for_environment: bool = False
    """With an environment, rows that differ in any column are different problems."""
    is_strict: bool = True
    has_replies: bool = False
    """For `sft`."""
    completion_column: str | None = None

    @property
    def headings(self) -> set[str]:
        named = (self.prompt_column or "prompt", self.answer_column or "answer", *self._variables)
        named += (self.completion_column or "completion", *_REPLIES) if self.has_replies else ()
        return {name.lower() for name in (*_PROMPTS, *_ANSWERS, *named)}

    def question(self, row: Row) -> str:
        """The text by which duplicate prompts are found. Raises `ValueError` if the row has no prompt."""
        row = _with_aliases(row)
        if self.answer_column and not _has(row, self.answer_column):
            raise ValueError(f"it has no `{self.answer_column}`, which `data.answer_column` names. {_columns(row)}")
        if self.has_replies:
            self._demonstration(row)
        if self._needs_prompt:
            prompt, _ = self._prompt(row)
            text = (
                prompt if isinstance(prompt, str) else "\n".join(m["content"] for m in prompt if m["role"] != "system")
            )
        else:
            text = ""
        for name in self._variables:
            text += "" if name == "prompt" else f"\n{row.get(name)}"
        return text

    def images(self, row: Row) -> list[Reference]:
        """The images in the prompt's message parts, or else in the image column. Raises `ValueError`."""
        row = _with_aliases(row)
        parts = image_parts(parsed(*_first(row, self._prompt_columns))) if self._needs_prompt else []
        if self.image_column is False:
            if parts:
                cause = "by its model, or by `data.image_column: false`"
                raise ValueError(f"its prompt holds an image, and this run takes none, {cause}. {TAKING_IMAGES}")
            return []
        if self.image_column and not _has(row, self.image_column):
            raise ValueError(f"it has no `{self.image_column}`, which `data.image_column` names. {_columns(row)}")
        columns = [
            references_in(_first(row, (key,))[1]) for key in ([self.image_column] if self.image_column else IMAGES)
        ]
        found, *others = [
            references for references in ([] if self.image_column else references_in(parts), *columns) if references
        ] or [[]]
        if any(other != found for other in others):
            raise ValueError("it has different images in two places. Keep one, or name it in `data.image_column`.")
        if len(found) > MAX_IMAGES:
            raise ValueError(f"it has over {MAX_IMAGES} images.")
        return found

    def problem(self, origin: str, row: Row, images: tuple[bytes, ...] = ()) -> Problem:
        row = _with_aliases(row)
        prompt, reply = self._prompt(row) if self._needs_prompt else ("", None)
        if self.template:
            prompt = self._filled(origin, prompt, row)
        answer = self._answer(row, reply["content"] if reply else None)
        problem = Problem(origin, prompt, answer, row, self.system_prompt, self.answer_column, images)
        if not self.has_replies:
            return problem
        demonstration, is_conversation = self._demonstration(row)
        return replace(problem, demonstration=(*demonstration,), is_conversation=is_conversation)

    def _demonstration(self, row: Row) -> tuple[Messages, bool]:
        """The messages that follow the prompt, and whether they are one conversation with it."""
        prompt, reply = self._prompt(row) if self._needs_prompt else ("", None)
        if reply is not None and not self.completion_column:
            return [reply], True
        columns = (self.completion_column,) if self.completion_column else tuple(filter(row.__contains__, _REPLIES))[:1]
        key, given = _first(row, columns)
        if key is None and not self.completion_column and not isinstance(prompt, str):
            return [], True
        if key is None:
            wanted = f"`{columns[0]}`" if columns else f"any of `{'`, `'.join(_REPLIES)}`"
            raise ValueError(f"it has no reply in {wanted}. {_columns(row)} `data.completion_column` names one.")
        given = parsed(key, given)
        if isinstance(given, list) and any(isinstance(one, dict) and {"role", "from"} & one.keys() for one in given):
            if (messages := as_messages(key, given))[0]["role"] != "assistant":
                raise ValueError(
                    f"`{key}` does not begin with a reply. Name a whole conversation in `data.prompt_column`."
                )
            return with_plain_calls(messages), False
        text = json.dumps(given, ensure_ascii=False, default=str) if isinstance(given, list | dict) else _as_text(given)
        return [{"role": "assistant", "content": text}], False

    @property
    def _prompt_columns(self) -> tuple[str, ...]:
        if self.has_replies and not (self.prompt_column or self.completion_column):
            return tuple(
                dict.fromkeys(("messages", "conversations", *_PROMPTS))
            )  # Many sets repeat the first turn beside.
        return (self.prompt_column,) if self.prompt_column else _PROMPTS

    @functools.cached_property
    def _variables(self) -> tuple[str, ...]:
        return template_variables(self.template) if self.template else ()

    @functools.cached_property
    def _needs_prompt(self) -> bool:
        if self.template and self.prompt_column and "prompt" not in self._variables:
            raise BadInput("`data.prompt_column` is set, but `data.template` does not use {{ prompt }}.")
        return not self.template or "prompt" in self._variables

    def _prompt(self, row: Row) -> tuple[str | Messages, Row | None]:
        """Returns the prompt and, if the row is a whole conversation, its final assistant reply."""
        key, prompt = _first(row, self._prompt_columns)
        if key is None:
            raise ValueError(self._why_no_prompt(row))
        if key == "input" and row.get("instruction") and not (self.prompt_column or self.template):
            raise ValueError("it has both `instruction` and `input`. Say how to join them, with `data.template`.")
        if self.is_strict and key in _PARTS_OF_A_QUESTION and not self.prompt_column:
            _require_whole_question(key, prompt, row, self._variables)
        if self.is_strict and key != "prompt" and _texts_in(row.get("tools")) and not self.prompt_column:
            raise ValueError(
                "the model would not see the column `tools`. Name functions in the recipe's `tools`, and to leave the "
                f"column out, set `data.prompt_column: {key}`."
            )
        if isinstance(prompt := parsed(key, prompt), str):
            if not prompt or prompt.isspace():
                raise ValueError(f"`{key}` is empty.")
            return prompt, None
        messages = as_messages(key, prompt)
        messages = with_plain_calls(messages) if self.is_strict else messages
        takes_system = key == "conversations" or self.is_strict
        if takes_system and isinstance(row.get("system"), str) and row["system"] and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": row["system"]}, *messages]
        if messages[-1]["role"] != "assistant":
            return messages, None
        if len(messages) == 1 or messages[-2]["role"] == "assistant":
            raise ValueError(f"`{key}` ends with the assistant's turn, and has no question before it.")
        # In `prompt`, a final assistant turn is a prefill to continue. Elsewhere it is the reference answer.
        return (
            (messages, None)
            if key == "prompt" or (self.is_strict and key.lower() == "prompt")
            else (messages[:-1], messages[-1])
        )

    def _why_no_prompt(self, row: Row) -> str:
        if null := [key for key in self._prompt_columns if _has(row, key)]:
            return f"`{null[0]}` is null."
        if self.prompt_column:
            return f"it has no `{self.prompt_column}`, which `data.prompt_column` names. {_columns(row)}"
        return f"it has none of `{'`, `'.join(_PROMPTS)}`. {_columns(row)} Name one in `data.prompt_column`."

    def _answer(self, row: Row, reply: str | None) -> Any:
        keys = (self.answer_column,) if self.answer_column else _ANSWERS
        key, answer = _first(row, tuple(key for key in keys if row.get(key) != ""))
        if key is None:
            answer = _first(row, keys)[1] if reply is None else reply
        if self.is_strict and isinstance(answer, list | dict):
            return json.dumps(answer, ensure_ascii=False, default=str)
        if answer is None or isinstance(answer, list | dict | bytes):
            return answer
        if not isinstance(answer, str):
            return _as_text(answer)
        # GSM8K's worked solutions end in `#### 72`, and MATH's have the result in \boxed{}.
        working, _, result = answer.strip().partition("####")
        is_marked = _RESULT.fullmatch(result) and (working.strip() or any(map(str.isdigit, result)))
        if is_marked and key != "output":
            return result.strip()
        return (_last_boxed(answer) if key in ("solution", None) else None) or answer

    def _filled(self, origin: str, prompt: str | Messages, row: Row) -> str | Messages:
        assert self.template
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            return [*self._filled(origin, prompt[:-1], row), prompt[-1]]
        own = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        chance = random.Random(repr(sorted(row.items()))) if "random" in self.template else None
        try:
            text = _parsed(self.template)[0].render(
                {k: v for k, v in row.items() if v is not None} | {"prompt": own, "_random": chance}
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"{origin}: `data.template` fails on it: {error}") from None
        if not text.strip():
            raise BadInput(f"{origin}: `data.template` gives an empty prompt.")
        return text if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": text}]


def template_variables(template: str) -> tuple[str, ...]:
    return _parsed(template)[1]


@functools.lru_cache(maxsize=4)
def _parsed(template: str) -> tuple[Template, tuple[str, ...]]:
    try:
        variables, compiled = meta.find_undeclared_variables(_JINJA.parse(template)), _JINJA.from_string(template)
    except TemplateSyntaxError as error:
        raise BadInput(f"`data.template` is no Jinja template: {error.message}.") from None
    if not variables:
        raise BadInput("`data.template` uses no column. Write them in double braces, such as {{ prompt }}.")
    return compiled, tuple(sorted(variables))


def _require_whole_question(key: str, question: Any, row: Row, used: tuple[str, ...]) -> None:
    for name in (name for name in _parts_of(key, tuple(row)) if name not in used):
        asked = "\n".join(_texts_in(question)) if not isinstance(question, str) else question
        # Some sets also have the whole example as one text.
        if not all(text in asked or asked in text for text in _texts_in(row[name])):
            raise ValueError(
                f"the prompt would be `{key}` without the column `{name}`. Join them, as with `data.template`: "
                f'"{{{{ {name} }}}} {{{{ {key} }}}}". To leave it out, set `data.prompt_column: {key}`.'
            )


@functools.lru_cache(maxsize=256)
def _parts_of(key: str, columns: tuple[str, ...]) -> list[str]:
    return [name for name in columns if _PARTS_OF_A_QUESTION[key].fullmatch(name)]


def _texts_in(cell: Any) -> list[str]:
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, list | dict):
        return [text for item in (cell.values() if isinstance(cell, dict) else cell) for text in _texts_in(item)]
    return [] if cell is None or cell != cell else [str(cell).strip()]


def _with_aliases(row: Row) -> Row:
    """A column called `Answer` can also be found as `answer`."""
    aliases = _aliases(tuple(row))
    return row | {alias: row[key] for alias, key in aliases.items()} if aliases else row


@functools.lru_cache(maxsize=256)
def _aliases(keys: tuple[str, ...]) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for key in keys:
        alias = key.strip().lower()
        if alias not in keys and aliases.setdefault(alias, key) != key and alias in (*_PROMPTS, *_ANSWERS, *IMAGES):
            raise ValueError(f"both `{aliases[alias]}` and `{key}` could be the column `{alias}`.")
    return aliases


def _first(row: Row, keys: tuple[str, ...]) -> tuple[str | None, Any]:
    for key in keys:
        value = row.get(key)
        if value is None:
            holder, name = _holder(row, key)
            value = holder.get(name)
        if value is not None and value == value:  # pandas writes NaN for an empty cell.
            return key, value
    return None, None


def _has(row: Row, key: str) -> bool:
    holder, name = _holder(row, key)
    return key in row or name in holder


def _holder(row: Row, dotted: str) -> tuple[Row, str]:
    """The object in which the last part of a dotted name is looked up."""
    if "." not in dotted:
        return row, dotted if dotted in row else dotted.lower()
    outer, _, rest = dotted.partition(".")
    return _holder(inner, rest) if isinstance(inner := row.get(outer), dict) else ({}, rest)


def _columns(row: Row) -> str:
    return f"Its columns are: {some_of(row.keys() - _aliases(tuple(row)).keys(), 10) or 'none'}."


def _as_text(value: Any) -> str:
    # Parquet's float32 0.1 arrives as 0.10000000149011612.
    if type(value) is float and len(repr(value)) > 16 and abs(value) < 1e38 and float(np.float32(value)) == value:
        return str(np.float32(value))
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest) if found else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[: brace.start()]
    return None
