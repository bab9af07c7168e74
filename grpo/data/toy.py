"""Data sets that built-in recipes make for themselves."""

import random
from collections.abc import Callable

_NAMES = "Mia Nick Ben Anna Tom Sara Leo Emma Max Lily Sam Kate Jack Nina Paul Rose".split()  # noqa: SIM905
_HELD_OUT = 100


def _ages() -> list[dict[str, str]]:
    rng = random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < 2000 + _HELD_OUT:
        ages = dict(zip(rng.sample(_NAMES, 3), rng.sample(range(10, 100), 3), strict=True))
        asked = rng.choice(list(ages))
        facts = " ".join(f"{name} is {age}." for name, age in ages.items())
        answers[f"{facts} How old is {asked}? Answer with a number only."] = str(ages[asked])
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]


TOY_DATA: dict[str, Callable[[], list[dict[str, str]]]] = {
    "builtin:ages/train": lambda: _ages()[_HELD_OUT:],
    "builtin:ages/eval": lambda: _ages()[:_HELD_OUT],
}
