"""Writes the example's data to the folder `data/` beside it: two tasks, and conversations that show how to answer."""

import json
import random
from pathlib import Path

NAMES = ["Mia", "Nick", "Ben", "Anna", "Tom", "Sara", "Leo", "Emma", "Max", "Lily", "Sam", "Kate"]
CITIES = ["Paris", "Rome", "London", "Berlin", "Madrid", "Tokyo", "Boston", "Sydney", "Chicago", "Vienna"]
ANIMALS = ["cat", "dog", "horse", "fish", "bird", "goat", "frog", "duck"]
HELD_OUT = 40


def age(chance: random.Random) -> dict[str, str]:
    ages = dict(zip(chance.sample(NAMES, 3), chance.sample(range(10, 100), 3), strict=True))
    asked, facts = chance.choice([*ages]), " ".join(f"{name} is {years}." for name, years in ages.items())
    return {"prompt": f"{facts} How old is {asked}?", "answer": str(ages[asked])}


def resident(chance: random.Random) -> dict[str, str]:
    """Its columns have other names, which the recipe's set says."""
    homes = dict(zip(chance.sample(CITIES, 3), chance.sample(NAMES, 3), strict=True))
    asked, facts = chance.choice([*homes]), " ".join(f"{name} lives in {city}." for city, name in homes.items())
    return {"facts": facts, "city": asked, "person": homes[asked]}


def conversation(chance: random.Random) -> dict[str, list[dict[str, str]]]:
    """It is about neither task, so the warm-up teaches only the form of an answer."""
    name, animal, count = chance.choice(NAMES), chance.choice(ANIMALS), chance.randrange(2, 100)
    question, answer = chance.choice(
        [
            (f"{name} has a {animal}. Who has a {animal}?", name),
            (f"{name} has a {animal}. What does {name} have?", animal),
            (f"{name} has {count} books. How many books does {name} have?", count),
        ]
    )
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": f"Answer: {answer}"}]}


if __name__ == "__main__":
    folder, chance = Path(__file__).with_name("data"), random.Random(0)
    folder.mkdir(exist_ok=True)
    for name, make in {"ages": age, "cities": resident, "chats": conversation}.items():
        lines = list(dict.fromkeys(json.dumps(make(chance)) + "\n" for _ in range(1000)))
        (folder / f"{name}-test.jsonl").write_text("".join(lines[:HELD_OUT]))
        (folder / f"{name}.jsonl").write_text("".join(lines[HELD_OUT:]))
