"""The answer that a reply gives, as each built-in reward reads it. Equal texts are one vote in a majority."""

from collections.abc import Mapping
from typing import Any

from grpo.rewards.final_answer import final_answer
from grpo.rewards.math_equality import stated_answer
from grpo.rewards.numbers import numbers_in, plainly
from grpo.rewards.options import picked_options


def answer_in(final: str, reward: str, args: Mapping[str, Any]) -> str | None:
    """Empty if the reply gives none. None if that reward reads no answer."""
    match reward:
        case "exact":
            return final.strip().removeprefix("<answer>").removesuffix("</answer>").strip()
        case "number":
            found = numbers_in(final)
            return plainly(found[0 if args.get("pick") == "first" else -1]) if found else ""
        case "choice":
            return "".join(sorted(picked_options(final_answer(final))))
        case "math":
            return stated_answer(final)
    return None
