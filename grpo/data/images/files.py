"""From an image file's bytes to the picture that a person would see. Each function raises `ValueError`."""

import hashlib
import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_BYTES = 50 * 10**6
MAX_PIXELS = 64 * 10**6
TOO_MANY_BYTES = f"has over {MAX_BYTES // 10**6} MB"
_TOO_MANY_PIXELS = f"has over {MAX_PIXELS // 10**6} million pixels"
# Some of Pillow's other readers start programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_ON_ITS_SIDE = (5, 6, 7, 8)


def digests(images: Iterable[bytes]) -> bytes:
    """Empty for no images."""
    return b"".join(hashlib.sha256(image).digest() for image in images)


def require_header(content: bytes) -> None:
    """Decodes nothing, so it is quick whatever the image claims to be."""
    with _opened(content):
        pass


def whole_size(content: bytes) -> tuple[int, int]:
    """Height and width when upright. It decodes the file, which alone shows that all of it is there."""
    with _opened(content) as image:
        height, width = image.height, image.width
        image.draft(None, (1, 1))  # A JPEG is then read at an eighth of its size.
        image.load()
        return (width, height) if image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE else (height, width)


def is_nearly_black(content: bytes) -> bool:
    """Scanners store 10, 12 or 14 bits in files of 16, and do not say which."""
    with _opened(content) as image:
        return image.mode.startswith("I;16") and 0 < int(np.asarray(image).max()) < 2**14


def picture(content: bytes) -> Image.Image:
    """Upright, in RGB, and on white where it is transparent. Of several frames, the first."""
    with _opened(content) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith("I;16"):  # Pillow would clip all but the darkest values to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    refusal = TOO_MANY_BYTES if len(content) > MAX_BYTES else None
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                refusal = _TOO_MANY_PIXELS
            elif image.mode in ("I", "F"):
                refusal = "has 32-bit values, which do not say what is black and what is white"
            if not refusal:
                yield image
    except Image.DecompressionBombError:
        refusal = _TOO_MANY_PIXELS
    except UnidentifiedImageError:
        refusal = f"is no image in one of the formats {', '.join(_FORMATS)}"
    except Exception as error:  # Each of Pillow's readers has errors of its own.
        refusal = f"is broken: {error}"
    if refusal:
        raise ValueError(refusal)
