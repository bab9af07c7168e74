"""Images as people keep them, from the row to the pixels."""

import base64
import io
import json
import struct
import time
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from grpo.data import data_set
from grpo.data.images.files import is_nearly_black, picture, whole_size
from grpo.data.lengths import PromptMeasurer
from grpo.data.problems import Problem
from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from tests.support.vision_models import noise, saved

CAT = saved(noise(0))
ASKED = "What is this?"


def parts(**image):
    return [{"role": "user", "content": [{"type": "image"} | image, {"type": "text", "text": ASKED}]}]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "my cat.png").write_bytes(CAT)

    def read(*rows, kind="jsonl", sees=True, **settings):
        data_set._read.cache_clear()
        file = tmp_path / f"data.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(list(rows)), file)
        else:
            file.write_text("".join(json.dumps(row) + "\n" if kind == "jsonl" else row for row in rows))
        return load_splits(Data(train=str(file), **settings), sees_images=sees).train

    return read


@pytest.fixture(scope="module")
def smol(tiny):
    return Tokenizer(tiny("idefics3"), Data(train="unused"))


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"prompt": ASKED, "Image": "pictures/my cat.png"}, {}),
        ({"prompt": f"<image>{ASKED}", "images": ["./pictures/my cat.png"]}, {}),
        ({"prompt": ASKED, "image": f"data:image/png;base64,{base64.b64encode(CAT).decode()}"}, {}),
        ({"prompt": ASKED, "meta": {"file": "pictures/my cat.png"}}, {"image_column": "meta.file"}),
        ({"prompt": parts(), "image": {"path": "pictures/my cat.png", "bytes": None}}, {}),
        ({"messages": parts(image="pictures/my cat.png")}, {}),
        ({"messages": parts(type="image_url", image_url={"url": "pictures/my cat.png"})}, {}),
        ({"prompt": ASKED, "image": CAT}, {"kind": "parquet"}),
        ({"prompt": parts(), "images": [{"bytes": CAT, "path": "gone.png"}]}, {"kind": "parquet"}),
        (f"prompt,image\n{ASKED}, pictures/my cat.png\n", {"kind": "csv"}),
        (f'prompt,images\n{ASKED},"[""pictures/my cat.png""]"\n', {"kind": "csv"}),
    ],
)
def test_every_usual_form_gives_the_same_prompt(read, smol, row, settings):
    problem = read(row, **settings)[0]
    assert problem.images == (CAT,)
    assert smol.render(problem) == f"<s>user: <image>{ASKED}\nassistant:"


def test_rows_may_lack_an_image_and_a_file_url_is_a_path(read, tmp_path):
    url = (tmp_path / "pictures" / "my cat.png").as_uri()
    data = read(*({"prompt": ASKED, "image": image} for image in (url, None, "", [])))
    assert [problem.images for problem in data] == [(CAT,), (), (), ()]
    assert len(set(data.prompt_hashes)) == 2


def claiming_to_be(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + CAT[24:29]
    return CAT[:12] + header + struct.pack(">I", zlib.crc32(header)) + CAT[33:]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("pictures/dog.png", "the image 'pictures/dog.png' is missing"),
        ("pictures", "is missing"),
        ("https://example.org/cat.png", "is a URL"),
        (b"<html>Not found</html>", "image 1 is no image in one of the formats"),
        (b"", "is no image"),
        (claiming_to_be(9_000, 9_000), "has over 64 million pixels"),
        (claiming_to_be(100_000, 100_000), "has over 64 million pixels"),
        (saved(Image.new("F", (4, 4)), "TIFF"), "has 32-bit values"),
        ({"bytes": b"", "path": None}, "is no image"),
        ({"bytes": CAT, "max_pixels": 9}, "has a `max_pixels` of its own"),
        (7, "an image must be a path"),
        ([CAT] * 65, "over 64 images"),
    ],
    ids=range(12),
)
def test_a_bad_image_is_refused_at_once_with_its_row(read, image, message):
    began = time.monotonic()
    with pytest.raises(BadInput, match=f"data.parquet, row 2: .*{message}"):
        read({"prompt": ASKED, "image": None}, {"prompt": ASKED, "image": image}, kind="parquet")
    assert time.monotonic() - began < 5


def test_a_huge_file_is_not_read(read, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(BadInput, match=r"row 1: the image 'huge\.png' has over 50 MB"):
        read({"prompt": ASKED, "image": "huge.png"})


def test_an_image_is_part_of_the_data(read, tmp_path):
    data = read(row := {"prompt": ASKED, "image": "pictures/my cat.png"})
    (tmp_path / row["image"]).write_bytes(saved(noise(1)))
    assert read(row).fingerprint != data.fingerprint
    with pytest.raises(BadInput, match="row 1: its image has changed since the run started"):
        data[0]


def test_a_text_model_never_gets_images_silently(read):
    with pytest.raises(BadInput, match="row 1: its prompt holds an image, and this run takes none"):
        read({"prompt": parts(), "image": "pictures/my cat.png"}, sees=False)
    with pytest.raises(BadInput, match=r"`data\.image_column` is set, and the model takes no images"):
        read({"prompt": ASKED, "photo": "pictures/my cat.png"}, sees=False, image_column="photo")


@pytest.mark.parametrize(
    ("kind", "prompt", "images", "message"),
    [
        ("idefics3", "<image> or <image>?", [CAT], r"2 place\(s\) for an image, and it has 1"),
        ("idefics3", "<image>?", [], r"1 place\(s\) for an image, and it has 0"),
        ("qwen2_vl", "<|image_pad|>?", [CAT], r"has <\|image_pad\|> 2 time"),
        ("idefics3", ASKED, [CAT[:-200]], "image 1 is broken"),
        ("idefics3", ASKED, [CAT, saved(noise(0, 99, 99), "JPEG")[:-900]], "image 2 is broken"),
        ("qwen2_vl", ASKED, [saved(noise(0, 2, 900))], "the model's processor refuses image 1"),
    ],
    ids=range(6),
)
def test_what_only_the_model_can_tell_is_refused_with_its_row(tiny, kind, prompt, images, message):
    measurer = PromptMeasurer(Tokenizer(tiny(kind), Data(train="unused")), 1000)
    with pytest.raises(BadInput, match=f"row 7: .*{message}"):
        measurer.length(Problem("row 7", prompt, images=tuple(images)))


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("idefics3", {}), ("idefics3", {"size": {"longest_edge": 256}}), ("qwen2_vl", {"max_pixels": 900})],
)
def test_the_gauge_never_takes_a_prompt_for_shorter_than_it_is(tiny, kind, arguments):
    tokenizer = Tokenizer(tiny(kind), Data(train="unused", processor_args=arguments))

    @given(st.lists(st.tuples(st.integers(1, 150), st.integers(1, 150)), min_size=1, max_size=3))
    def holds(sizes):
        problem = Problem("row 1", ASKED, images=tuple(saved(noise(0, *size)) for size in sizes))
        assert PromptMeasurer(tokenizer, 100_000).length(problem) >= len(tokenizer.encode(problem))

    holds()


def test_processor_settings_are_obeyed_or_refused(tiny, smol):
    def with_settings(**arguments):
        return Tokenizer(tiny("idefics3"), Data(train="unused", processor_args=arguments))

    problem = Problem("row 1", ASKED, images=(CAT,))
    assert [len(t.prompt(problem)[1].slots) for t in (smol, with_settings(do_image_splitting=False))] == [20, 4]
    with pytest.raises(BadInput, match="Did you mean `do_image_splitting`"):
        with_settings(do_image_spliting=False)
    with pytest.raises(BadInput, match="processor refuses them"):
        with_settings(size="large")


def test_a_picture_is_what_a_viewer_shows():
    plain, turned = noise(0), Image.Exif()
    turned[0x0112] = 6
    on_its_side = saved(plain.rotate(90, expand=True), exif=turned)
    assert (picture(on_its_side).tobytes(), whole_size(on_its_side)) == (plain.tobytes(), (24, 40))
    grey = ImageOps.grayscale(plain)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert picture(saved(deep)).tobytes() == grey.convert("RGB").tobytes()
    assert picture(saved(Image.new("RGBA", (2, 2), (0, 0, 0, 0)))).getpixel((0, 0)) == (255, 255, 255)
    assert picture(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")).getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize(("brightest", "is_dark"), [(4095, True), (60000, False), (0, False)])
def test_a_16_bit_image_that_uses_little_of_its_range_is_known(brightest, is_dark):
    Image.fromarray(np.linspace(0, brightest, 64).reshape(8, 8).astype(np.uint16)).save(file := io.BytesIO(), "PNG")
    assert is_nearly_black(file.getvalue()) == is_dark
