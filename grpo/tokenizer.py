"""The one place where text becomes token ids, and ids become text."""

import json
import re
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from grpo.data.settings import Data
from grpo.errors import BadInput
from grpo.problems import Messages, Problem


class Tokenizer:
    def __init__(self, model_folder: Path, settings: Data) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        self.stop_ids = _declared_stop_ids(model_folder, self._tokenizer.eos_token_id)
        template = self._tokenizer.chat_template if settings.chat_template else None
        self.has_chat_template, self._template_args = bool(template), settings.chat_template_args
        for name in self._template_args:
            if not re.search(rf"\b{re.escape(name)}\b", str(template or "")):
                lack = f"the model's chat template does not use `{name}`" if template else "the model has none"
                raise BadInput(f"`data.chat_template_args` is for the chat template, and {lack}.")

    def render(self, problem: Problem) -> str:
        if not self.has_chat_template:
            return _plain_text(problem.messages)
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    problem.messages, add_generation_prompt=True, tokenize=False, **self._template_args
                )
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"{problem.origin}: the model's chat template refuses it: {error}") from None

    def encode(self, problem: Problem) -> np.ndarray:
        text, start = self.render(problem), self._tokenizer.bos_token
        # A chat template writes its own start token, and so may a prompt that was rendered beforehand.
        has_start = self.has_chat_template or bool(start and text.startswith(start))
        return np.asarray(self._tokenizer.encode(text, add_special_tokens=not has_start), dtype=np.int32)

    def encode_reply(self, text: str) -> np.ndarray:
        """Only for made-up replies. What a model sampled is never tokenized again."""
        return np.asarray(self._tokenizer.encode(text, add_special_tokens=False), dtype=np.int32)

    def decode(self, ids: np.ndarray) -> str:
        """Leaves out a final stop token, special tokens, and ids that only pad the model's output layer."""
        kept = ids[:-1] if ids[-1] in self.stop_ids else ids
        return str(self._tokenizer.decode(kept[kept < len(self._tokenizer)].tolist(), skip_special_tokens=True))


def _plain_text(messages: Messages) -> str:
    if all(message["role"] in ("system", "user") for message in messages):
        return "\n\n".join(message["content"] for message in messages)
    return "".join(f"{message['role'].title()}: {message['content']}\n\n" for message in messages) + "Assistant:"


def _declared_stop_ids(folder: Path, tokenizer_stop: int | None) -> frozenset[int]:
    declared = [tokenizer_stop]
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            ids = json.loads(file.read_bytes()).get("eos_token_id")
            declared += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in declared if token is not None)
