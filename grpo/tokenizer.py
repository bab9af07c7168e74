"""The one place where text becomes token ids, and ids become text."""

import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from grpo.errors import BadInput
from grpo.problems import Problem


class Tokenizer:
    def __init__(self, model_folder: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
        self.stop_ids = _declared_stop_ids(model_folder, self._tokenizer.eos_token_id)

    def render(self, problem: Problem) -> str:
        if not self._tokenizer.chat_template:
            if not isinstance(problem.columns["prompt"], str):
                raise BadInput(
                    f"{problem.origin}: the prompt is a list of messages, but the model has no chat template."
                )
            return problem.text
        try:
            return str(
                self._tokenizer.apply_chat_template(problem.messages, add_generation_prompt=True, tokenize=False)
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"{problem.origin}: the model's chat template refuses it: {error}") from None

    def encode(self, problem: Problem) -> np.ndarray:
        # A chat template writes its own start token.
        ids = self._tokenizer.encode(self.render(problem), add_special_tokens=not self._tokenizer.chat_template)
        return np.asarray(ids, dtype=np.int32)

    def decode(self, ids: np.ndarray) -> str:
        """Leaves out a final stop token, special tokens, and ids that only pad the model's output layer."""
        kept = ids[:-1] if ids[-1] in self.stop_ids else ids
        return str(self._tokenizer.decode(kept[kept < len(self._tokenizer)].tolist(), skip_special_tokens=True))


def _declared_stop_ids(folder: Path, tokenizer_stop: int | None) -> frozenset[int]:
    declared = [tokenizer_stop]
    for file in (folder / "config.json", folder / "generation_config.json"):
        if file.exists():
            ids = json.loads(file.read_bytes()).get("eos_token_id")
            declared += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in declared if token is not None)
