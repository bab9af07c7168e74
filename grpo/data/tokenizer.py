"""The one place where text becomes token ids, and ids become text."""

import copy
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoConfig, AutoTokenizer

from grpo.data.images.families import family_of
from grpo.data.images.processor import Pixels, in_parts, processor_of, with_images_placed
from grpo.data.images.references import MARK
from grpo.data.messages import with_calls_as_text
from grpo.data.problems import Messages, Problem
from grpo.data.settings import Data
from grpo.data.stop_tokens import declared_stop_ids, ends_of_turn
from grpo.data.vocabulary import Vocabulary
from grpo.errors import BadInput
from grpo.rewards.reasoning import MARKS, ends_in_reasoning, opens_reasoning
from grpo.turns.calls import FORMATS, Reader, Schemas, parsed_by
from grpo.turns.chat import Chat, tool_message
from grpo.turns.exchange import CUT, ToolCall

_END_OF_A_PROMPT = 24
_SETS_OF_TOOLS = 256
# For templates that write today's date. A resumed run must have the same prompts.
_TEMPLATE_DATE = datetime(2026, 1, 1)


class Tokenizer:
    def __init__(self, model_folder: Path, settings: Data, tools: Schemas | None = None) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        self.vocabulary = Vocabulary(len(self._tokenizer), self._tokenizer.get_added_vocab(), _rows(model_folder))
        self.processor = processor_of(model_folder, settings.processor_args) if family_of(model_folder) else None
        if self.processor and self.processor.chat_template:
            self._tokenizer.chat_template = self.processor.chat_template
        self._tokenizer.chat_template = _on_a_fixed_date(self._tokenizer.chat_template)
        template = self._tokenizer.chat_template if settings.chat_template else None
        if self.processor and not template:
            raise BadInput("A model that takes images needs its chat template, which says where they go.")
        self.has_chat_template, self._template_args = bool(template), settings.chat_template_args
        for name in self._template_args:
            if not re.search(rf"\b{re.escape(name)}\b", str(template or "")):
                lack = f"the model's chat template does not use `{name}`" if template else "the model has none"
                raise BadInput(f"`data.chat_template_args` is for the chat template, and {lack}.")
        self.is_strict, self.stop_ids = settings.strict, self._stop_ids(model_folder, settings)
        self._settings, self.chat = settings, self._chat(settings, tools or {})
        self._offering = lru_cache(_SETS_OF_TOOLS)(self._copy_offering)

    def with_tools(self, tools: Schemas) -> "Tokenizer":
        """Each data set has its own, and so has each request of an agent."""
        return self._offering(json.dumps(tools))

    def _copy_offering(self, tools: str) -> "Tokenizer":
        other = copy.copy(self)
        other.chat = self._chat(self._settings, json.loads(tools))
        return other

    def _chat(self, settings: Data, tools: Schemas) -> Chat:
        if tools and not self.has_chat_template:
            raise BadInput("`tools` are offered through the chat template, and there is none in use.")
        chat = Chat(
            self._apply_template, tools, self.stop_marks, self._readers(settings), self._tokenizer.get_added_vocab()
        )
        if chat.is_unreadable and settings.tool_formats is None:
            raise BadInput(
                f"The model's chat template teaches tool calls in a format that is none of {', '.join(FORMATS)}. "
                "To explain the tools in the prompt instead, in the Hermes format, set `data.tool_formats=[]`."
            )
        return chat

    def _readers(self, settings: Data) -> Mapping[str, Reader]:
        if settings.tool_formats is not None:
            return {name: FORMATS[name] for name in settings.tool_formats}
        has_grammar = getattr(self._tokenizer, "response_template", None)
        return FORMATS | (
            {"tokenizer's own": partial(parsed_by, self._tokenizer.parse_response)} if has_grammar else {}
        )

    @property
    def stop_tokens(self) -> dict[int, str]:
        return {stop: str(self._tokenizer.decode([stop])) for stop in sorted(self.stop_ids)}

    @cached_property
    def stop_marks(self) -> list[str]:
        """The stop tokens that a template can write."""
        return [self.stop_tokens[stop] for stop in sorted(self.stop_ids & self._tokenizer.added_tokens_decoder.keys())]

    def end_of_turn(self, *, calls_tools: bool) -> str:
        """The stop token that follows a reply in a longer conversation, or else the end of the text."""
        following = (
            tool_message(next(iter(self.chat.schemas), "tool"), ".")
            if calls_tools
            else {"role": "user", "content": "."}
        )
        between = self.chat.between_replies([following]).lstrip() if self.has_chat_template else ""
        if mark := next((mark for mark in self.stop_marks if between.startswith(mark)), self._tokenizer.eos_token):
            return str(mark)
        raise BadInput("The model's tokenizer has no token that ends a reply.")

    def _stop_ids(self, folder: Path, settings: Data) -> frozenset[int]:
        stops, added = (
            declared_stop_ids(folder) | {self._tokenizer.eos_token_id} - {None},
            self._tokenizer.get_added_vocab(),
        )
        # Also with `data.chat_template: false`, as prompts may have been through the template beforehand.
        if settings.stop_at_end_of_turn and self._tokenizer.chat_template:
            stops |= {
                added[token] for token in ends_of_turn(partial(self._applied, add_generation_prompt=False), added)
            }
        return frozenset(stop for stop in stops if 0 <= stop < self.vocabulary.rows)

    def render(self, problem: Problem, *, is_finished: bool = False) -> str:
        """Up to where the reply begins. With `is_finished`, the last message is the whole reply."""
        try:
            messages = with_images_placed(problem.messages, len(problem.images)) if self.processor else problem.messages
        except ValueError as error:
            raise BadInput(f"{problem.origin}: {error}") from None
        try:
            text = self.chat.render(messages, partial(self._apply_template, is_finished=True) if is_finished else None)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"{problem.origin}: the model's chat template refuses it: {error}") from None
        if self.processor and (places := text.count(self.processor.token)) != len(problem.images):
            raise BadInput(
                f"{problem.origin}: it has {len(problem.images)} image(s), and after the chat template "
                f"its prompt has {self.processor.token} {places} time(s)."
            )
        return text

    def require_every_role(self, problem: Problem) -> None:
        """A template passes over a message whose role it does not know."""
        marks = [f"message{at}mark" for at in range(len(problem.messages))]
        marked = [
            one if one.get("tool_calls") else one | {"content": mark}
            for one, mark in zip(problem.messages, marks, strict=True)
        ]
        text = self.render(replace(problem, prompt=marked, images=())) if self.is_strict else "".join(marks)
        for message in (message for message in marked if message["content"] not in text):
            if not message.get("tool_calls"):  # Some templates write only the call.
                raise BadInput(
                    f"{problem.origin}: the model's chat template leaves out its `{message['role']}` message. "
                    "Give that a role that the template knows, such as `system` or `user`, or set `data.strict: false`."
                )

    def require_not_rendered(self, problem: Problem) -> None:
        texts = (message["content"].lstrip() for message in problem.messages if message["role"] in ("system", "user"))
        if self.is_strict and self.has_chat_template and any(text.startswith(self._template_tokens) for text in texts):
            raise BadInput(
                f"{problem.origin}: its prompt has been through a chat template already, and would be again. "
                "Set `data.chat_template: false`, or `data.strict: false` if that is meant."
            )

    @cached_property
    def _template_tokens(self) -> tuple[str, ...]:
        frame = self.chat.render([{"role": "user", "content": "."}])
        return tuple(
            token
            for token in self._tokenizer.get_added_vocab()
            if token.strip() and token in frame and token not in MARKS
        )

    def encode(self, problem: Problem) -> np.ndarray:
        return self.prompt(problem)[0]

    def prompt(self, problem: Problem) -> tuple[np.ndarray, Pixels | None]:
        text, start = self.render(problem), self._tokenizer.bos_token
        if self.processor and problem.images:
            ids, pixels = self.processor.encode(text, problem.images)
            return self.vocabulary.embedded(ids, f"{problem.origin}: its prompt"), pixels
        # A chat template writes its own start token, and so may a prompt that was rendered beforehand.
        has_start = self.has_chat_template or bool(start and text.startswith(start))
        ids = np.asarray(self._tokenizer.encode(text, add_special_tokens=not has_start), dtype=np.int32)
        return self.vocabulary.embedded(ids, f"{problem.origin}: its prompt"), None

    def encode_reply(self, text: str) -> np.ndarray:
        """Only for replies that are given or made up. What a model sampled is never tokenized again."""
        return np.asarray(self._tokenizer.encode(text, add_special_tokens=False), dtype=np.int32)

    def encode_after(self, prompt: str, reply: str) -> np.ndarray:
        """A given reply as it follows the prompt. On its own, it would get a leading space from some tokenizers."""
        for before in (prompt[-_END_OF_A_PROMPT * 8 :], "\n", "0"):  # The others serve if a token spans the boundary.
            start, both = self.encode_reply(before), self.encode_reply(before + reply)
            if np.array_equal(start, both[: len(start)]):
                return both[len(start) :]
        return self.encode_reply(reply)

    def encode_observations(self, observations: Messages, *, after_stop: bool) -> np.ndarray:
        """The tokens between two replies. With `after_stop`, leaves out the stop token that the model has sampled."""
        ids = self.vocabulary.embedded(self.encode_reply(self.chat.between_replies(observations)), "A later turn")
        return ids[1:] if after_stop and len(ids) and ids[0] in self.stop_ids else ids

    def without_control_tokens(self, text: str) -> str:
        """Breaks them up with a zero-width space, so that the text cannot fake a turn."""
        return self._control_tokens.sub(lambda token: f"{token[0][0]}\N{ZERO WIDTH SPACE}{token[0][1:]}", text)

    def as_observation(self, text: str, most_tokens: int) -> str:
        """Without control tokens, and without its middle if it is too long."""
        text = self.without_control_tokens(text)
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if len(spans := encoded["offset_mapping"]) <= most_tokens:
            return text
        half = (most_tokens - len(self.encode_reply(CUT))) // 2
        return text[: spans[half][0]] + CUT + text[spans[-half - 1][1] :]

    def decode(self, ids: np.ndarray, *, with_special: bool = False) -> str:
        """Leaves out a final stop token, and ids that only pad the model's output layer.

        Without `with_special`, it also leaves out the special tokens that are no tags or marks of reasoning.
        """
        kept = ids[:-1] if ids[-1] in self.stop_ids else ids
        kept = kept[kept < self.vocabulary.size]
        if with_special or not len(cuts := np.flatnonzero(np.isin(kept, self._unspoken_ids))):
            return str(self._tokenizer.decode(kept.tolist()))
        runs = (kept[start + 1 : end] for start, end in pairwise([-1, *cuts, len(kept)]))
        text = ""
        for piece in (self._tokenizer.decode(run.tolist()) for run in runs if len(run)):
            # Two words, or two numbers, must not become one.
            text += " " * bool(text and re.match(r"\w\w|\d[.,]\d|[-.,]\d", text[-1] + piece[:2])) + piece
        return text

    def leaves_reasoning_open(self, ids: np.ndarray, start_of_reply: str = "") -> bool:
        """Whether the reply after `ids` begins inside a reasoning block. `start_of_reply` is a prefill ending `ids`."""
        end = self._tokenizer.decode(ids[-_END_OF_A_PROMPT - len(start_of_reply.encode()) :].tolist())
        return ends_in_reasoning(start_of_reply, opens_reasoning(end.removesuffix(start_of_reply)))

    def calls_in(self, ids: np.ndarray, begins_in_reasoning: bool = False) -> list[ToolCall]:
        if not self.chat.has_tools:
            return []
        return self.chat.calls_in(self.decode(ids, with_special=True), begins_in_reasoning)

    @cached_property
    def _unspoken_ids(self) -> list[int]:
        added = self._tokenizer.added_tokens_decoder
        texts, ends = (
            {token.content for token in added.values()},
            {self._tokenizer.bos_token, self._tokenizer.eos_token},
        )
        pairs = [{text, text.replace("/", "", 1)} for text in texts if re.fullmatch(r"</\w\w+>", text)]
        spoken = MARKS.union(*(pair for pair in pairs if pair <= texts)) - ends
        return [
            at for at, token in added.items() if token.special and (token.content not in spoken or at in self.stop_ids)
        ]

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = [token for token in self._tokenizer.get_added_vocab() if len(token) > 1 and token[0] in "<["]
        return re.compile(
            "|".join(map(re.escape, sorted([*added, *self.vocabulary.unembedded, MARK], key=len, reverse=True)))
        )

    def _apply_template(self, messages: Messages, tools: list[dict[str, Any]] | None, is_finished: bool = False) -> str:
        if not self.has_chat_template:
            return _plain_text(messages)
        if (
            messages[-1]["role"] == "assistant" and not is_finished
        ):  # The start of the reply, which the model goes on from.
            prompt, start = self._apply_template(messages[:-1], tools), messages[-1]["content"]
            # The template may open the reasoning itself.
            is_repeated = start.startswith("<think>") and prompt.rstrip().endswith("<think>")
            return (prompt.rstrip().removesuffix("<think>") if is_repeated else prompt) + str(start)
        applied = partial(self._applied, tools=tools, add_generation_prompt=not is_finished)
        try:
            return applied(messages)
        except TypeError:  # DeepSeek's templates take a call's arguments only as JSON text.
            return applied(with_calls_as_text(messages))

    def _applied(self, messages: Messages, **options: Any) -> str:
        options |= {"tokenize": False} | self._template_args
        return str(self._tokenizer.apply_chat_template(in_parts(messages) if self.processor else messages, **options))


def _on_a_fixed_date(template: Any) -> Any:
    """Takes one template, several by name, or None."""
    if isinstance(template, dict):
        return {name: _on_a_fixed_date(one) for name, one in template.items()}
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return template and re.sub(call, lambda found: repr(_TEMPLATE_DATE.strftime(found[2])), template)


def _rows(folder: Path) -> int | None:
    """The number of rows in the model's embedding."""
    if not (folder / "config.json").exists():
        return None
    return int(AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config().vocab_size)


def _plain_text(messages: Messages) -> str:
    if all(message["role"] in ("system", "user") for message in messages):
        return "\n\n".join(message["content"] for message in messages)
    turns = "\n\n".join(f"{message['role'].title()}: {message['content']}" for message in messages)
    return turns if messages[-1]["role"] == "assistant" else f"{turns}\n\nAssistant:"
