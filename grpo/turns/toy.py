"""The tool and the game of the built-in recipes."""

import random
import re
import zlib

_COLOURS = ("red", "blue", "green", "black", "white", "yellow")


def age_of(name: str) -> int:
    """Looks up a person's age."""
    return 10 + zlib.crc32(name.encode()) % 90


class Doors:
    """Each room has three doors, and only one is open. Naming another ends the game."""

    def __init__(self, rooms: int = 3) -> None:
        self._rooms = rooms

    def reset(self, seed: int) -> str:
        self._random, self._passed = random.Random(seed), 0
        return self._next_room()

    def step(self, action: str) -> tuple[str, float, bool]:
        named = re.search("|".join(_COLOURS), action.lower())
        if not named or named[0] != self._open:
            return "That door stays shut.", 0.0, True
        self._passed += 1
        return self._next_room(), 1 / self._rooms, self._passed == self._rooms

    def _next_room(self) -> str:
        doors = self._random.sample(_COLOURS, 3)
        self._open = self._random.choice(doors)
        signs = " ".join(f"The {door} door is {'open' if door == self._open else 'locked'}." for door in doors)
        return f"{signs} Which door is open?"
