"""The model's own processor: it turns images into pixel values, and gives each its run of tokens."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoProcessor

from grpo.data.images.files import digests, picture, whole_size
from grpo.data.images.references import MARK
from grpo.data.problems import Messages, Problem
from grpo.errors import BadInput, suggestion

_PIXEL_KEYS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")
# Tokens that the chat template or the tokenizer may put around an image.
_AROUND_AN_IMAGE = 8
# With other settings, a processor's own estimate of an image's tokens can be too low.
_ESTIMATED_WELL = {"do_image_splitting", "min_pixels", "max_pixels"}
PIXEL_BYTES_AT_ONCE = 2 * 10**9


@dataclass(frozen=True, eq=False)
class Pixels:
    """A prompt's images."""

    digest: str
    tensors: dict[str, torch.Tensor]
    slots: np.ndarray
    """The places in the prompt that take the vision tower's output."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Processor:
    def __init__(self, folder: Path, arguments: Mapping[str, Any]) -> None:
        self._processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.chat_template, self.token = self._processor.chat_template, str(self._processor.image_token)
        own = self._processor.image_processor
        known = own.valid_kwargs.__annotations__.keys() - {"return_tensors", "device", "return_row_col_info"}
        for name in arguments.keys() - known:
            raise BadInput(f"`data.processor_args`: the model's processor has no `{name}`.{suggestion(name, known)}")
        try:
            self._processor.image_processor = type(own).from_dict(own.to_dict() | dict(arguments))
            self._processor.image_processor(np.zeros((64, 64, 3), np.uint8), **arguments)
        except Exception as error:  # transformers has no one class for settings that it cannot use.
            raise BadInput(f"`data.processor_args`: the model's processor refuses them: {error}") from None
        is_usual = arguments.keys() <= _ESTIMATED_WELL
        self._tokens_for = self._estimated if is_usual else functools.cache(self._counted)
        self._latest: dict[str, dict[str, torch.Tensor]] = {}

    @property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self._processor.image_processor.to_json_string()))

    def encode(self, text: str, images: Sequence[bytes]) -> tuple[np.ndarray, Pixels]:
        """`text` has `token` once for each image."""
        output = self._processor(
            text=[text], images=[[*map(picture, images)]], add_special_tokens=False, return_tensors="pt"
        )
        ids, digest = output["input_ids"][0].numpy().astype(np.int32), _digest(images)
        self._remember(digest, {key: output[key] for key in _PIXEL_KEYS if key in output})
        return ids, self.pixels(ids, images)

    def pixels(self, prompt_ids: np.ndarray, images: Sequence[bytes]) -> Pixels:
        """The pixel values of an encoded prompt. Cached, for a trainer that shares its process with the generator."""
        digest = _digest(images)
        if digest not in self._latest:
            self.encode(self.token * len(images), images)
        return Pixels(digest, self._latest[digest], np.flatnonzero(prompt_ids == self._processor.image_token_id))

    def most_tokens(self, problem: Problem) -> int:
        """An upper bound on the problem's image tokens. Raises if an image is broken or the processor refuses it."""
        total = 0
        for number, content in enumerate(problem.images, 1):
            try:
                size = whole_size(content)
            except ValueError as error:
                raise BadInput(f"{problem.origin}: image {number} {error}.") from None
            try:
                total += self._tokens_for(size)
            except (ValueError, ZeroDivisionError) as error:
                raise BadInput(f"{problem.origin}: the model's processor refuses image {number}: {error}") from None
        return total + _AROUND_AN_IMAGE * len(problem.images)

    def _estimated(self, size: tuple[int, int]) -> int:
        return int(self._processor._get_num_multimodal_tokens(image_sizes=[size]).num_image_tokens[0])

    def _counted(self, size: tuple[int, int]) -> int:
        return len(self._processor(text=[self.token], images=[[Image.new("RGB", size[::-1])]])["input_ids"][0])

    def _remember(self, digest: str, tensors: dict[str, torch.Tensor]) -> None:
        self._latest.pop(digest, None)
        held = sum(tensor.nbytes for entry in (tensors, *self._latest.values()) for tensor in entry.values())
        while self._latest and held > PIXEL_BYTES_AT_ONCE:
            held -= sum(tensor.nbytes for tensor in self._latest.pop(next(iter(self._latest))).values())
        self._latest[digest] = tensors


def processor_of(folder: Path, arguments: Mapping[str, Any]) -> Processor:
    return _shared(folder, json.dumps(arguments))


@functools.lru_cache(maxsize=1)
def _shared(folder: Path, arguments: str) -> Processor:
    return Processor(folder, json.loads(arguments))


def processor_files(folder: Path, arguments: Mapping[str, Any]) -> dict[str, str]:
    """The processor's config files with `arguments` applied, so a published model preprocesses as in training."""
    if not arguments:
        return {}
    settings, whole = Processor(folder, arguments).settings, folder / "processor_config.json"
    files = {"preprocessor_config.json": settings}
    if whole.exists() and "image_processor" in (nested := json.loads(whole.read_bytes())):
        files[whole.name] = nested | {"image_processor": settings}
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


def with_images_placed(messages: Messages, images: int) -> Messages:
    """Ensures one `<image>` mark for each image. Without any marks, the images open the first user message."""
    marks = sum(message["content"].count(MARK) for message in messages)
    if marks not in (0, images):
        raise ValueError(f"its prompt has {marks} place(s) for an image, and it has {images} image(s).")
    first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
    return [
        message | {"content": MARK * (images - marks) * (at == first) + message["content"]}
        for at, message in enumerate(messages)
    ]


def in_parts(messages: Messages) -> Messages:
    """Splits each message's content into text and image parts, as a processor's chat template expects."""
    return [message | {"content": _parts(message["content"])} for message in messages]


def _parts(content: str) -> list[dict[str, str]]:
    parts = [part for text in content.split(MARK) for part in ({"type": "image"}, {"type": "text", "text": text})]
    return [part for part in parts[1:] if part.get("text") != ""] or parts[1:]


def _digest(images: Sequence[bytes]) -> str:
    return hashlib.sha256(digests(images)).hexdigest()
