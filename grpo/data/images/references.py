"""The ways in which a row gives its images. Each function raises `ValueError`."""

import base64
import binascii
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from grpo.data.images.files import MAX_BYTES, TOO_MANY_BYTES

MARK = "<image>"
"""Stands in a prompt's text where an image goes."""
MAX_IMAGES = 64
PART_TYPES = ("image", "image_url")
_HOLDERS = ("bytes", "image", "image_url", "url", "path")
_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")

Reference = bytes | str


def references_in(value: Any) -> list[Reference]:
    """The images in a cell, or in a message's image part. Parquet fills an object's missing fields with nulls."""
    if value is None or value != value or value == "":
        return []
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("its images are a list written as text, and that text is no JSON.") from None
    if isinstance(value, bytes | str):
        return [value]
    if isinstance(value, list):
        return [reference for item in value for reference in references_in(item)]
    if isinstance(value, dict) and (value.keys() & _HOLDERS or value.get("type") in PART_TYPES):
        for key in (key for key in _SIZES if value.get(key) is not None):
            raise ValueError(f"an image has a `{key}` of its own. Set one for all in `data.processor_args`.")
        return references_in(next((value[key] for key in _HOLDERS if value.get(key)), value.get("bytes")))
    raise ValueError(f"an image must be a path, bytes, or an object with `bytes` or `path`, and not {value!r:.60}.")


def content_of(reference: Reference, folder: Path) -> bytes:
    """A relative path starts from `folder`."""
    if isinstance(reference, bytes):
        return reference
    if reference.startswith("data:"):
        try:
            return base64.b64decode(reference.partition(";base64,")[2])
        except (binascii.Error, ValueError):
            raise ValueError("is not in base64") from None
    if reference.startswith("file://"):
        reference = unquote(urlsplit(reference).path)
    elif re.match(r"[a-z0-9+]+://", reference.strip(), re.IGNORECASE):
        raise ValueError("is a URL. Download it, and give its path")
    file = folder / Path(reference.strip()).expanduser()
    try:
        if not file.is_file():
            raise ValueError(f"is missing: there is no file {file}")
        if file.stat().st_size > MAX_BYTES:
            raise ValueError(TOO_MANY_BYTES)
        return file.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def name_of(reference: Reference, at: int) -> str:
    is_path = isinstance(reference, str) and not reference.startswith("data:")
    return f"the image {reference!r:.200}" if is_path else f"image {at + 1}"
