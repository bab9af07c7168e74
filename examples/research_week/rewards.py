import re


def answered(completion: str, answer: str) -> dict[str, float | str | None]:
    """The whole reply is `Answer: ` and the right word. What it gives as `extracted` is its vote in the majority."""
    found = re.fullmatch(r"Answer: (\w+)", completion.strip())
    return {"score": float(bool(found and found[1] == answer)), "extracted": found[1] if found else None}
