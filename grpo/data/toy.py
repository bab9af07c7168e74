"""Data sets that built-in recipes make for themselves."""

import io
import random
from collections.abc import Callable
from functools import partial

from grpo.data.problems import Messages, Row
from grpo.turns.toy import age_of

_NAMES = "Mia Nick Ben Anna Tom Sara Leo Emma Max Lily Sam Kate Jack Nina Paul Rose".split()  # noqa: SIM905
_SURNAMES = "Hill Wood King Bell Ford Gray Hall Lane Long Park Reed Ross Shaw Ward West Lee".split()  # noqa: SIM905
_COLOURS = ("red", "green", "blue", "yellow", "black", "purple")
_HELD_OUT = 100


def _ages() -> list[Row]:
    rng = random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < 2000 + _HELD_OUT:
        ages = dict(zip(rng.sample(_NAMES, 3), rng.sample(range(10, 100), 3), strict=True))
        asked = rng.choice(list(ages))
        facts = " ".join(f"{name} is {age}." for name, age in ages.items())
        answers[f"{facts} How old is {asked}? Answer with a number only."] = str(ages[asked])
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]


def _circles() -> list[Row]:
    from PIL import Image, ImageDraw

    rng = random.Random(0)
    images: dict[bytes, str] = {}
    while len(images) < 400 + _HELD_OUT:
        image, count, file = Image.new("RGB", (128, 128), "white"), rng.randint(1, 3), io.BytesIO()
        for cell in rng.sample(range(9), count):
            x, y = (42 * at + rng.randrange(2, 14) for at in divmod(cell, 3))
            ImageDraw.Draw(image).ellipse((x, y, x + 26, y + 26), rng.choice(_COLOURS))
        image.save(file, "PNG")
        images[file.getvalue()] = str(count)
    prompt = "How many circles are there? Answer with a number."
    return [{"prompt": prompt, "image": image, "answer": answer} for image, answer in images.items()]


def _doors() -> list[Row]:
    return [{"prompt": "Answer with a colour only.", "seed": seed} for seed in range(1000 + _HELD_OUT)]


def _lookup(name: str) -> Messages:
    call = {"type": "function", "function": {"name": "age_of", "arguments": {"name": name}}}
    return [
        {"role": "user", "content": f"How old is {name}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "age_of", "content": str(age_of(name))},
        {"role": "assistant", "content": f"{name} is {age_of(name)}."},
    ]


def _lookups() -> list[Row]:
    """A small model needs examples to ever call the tool."""
    examples = [*_lookup("Eve Fox"), *_lookup("Ian Moss")]
    names = [f"{first} {last}" for first in _NAMES for last in _SURNAMES]
    return [
        {"prompt": [*examples, _lookup(name)[0]], "answer": str(age_of(name))}
        for name in random.Random(0).sample(names, len(names))
    ]


def _part(make: Callable[[], list[Row]], rows: slice) -> list[Row]:
    return make()[rows]


TOY_DATA: dict[str, Callable[[], list[Row]]] = {
    f"builtin:{name}/{split}": partial(_part, make, rows)
    for name, make in {"ages": _ages, "circles": _circles, "doors": _doors, "lookups": _lookups}.items()
    for split, rows in {"train": slice(_HELD_OUT, None), "eval": slice(_HELD_OUT)}.items()
}
