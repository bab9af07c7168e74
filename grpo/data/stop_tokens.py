"""The tokens that end a reply: those that a model's files name, and the one that ends a turn in its chat template."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from grpo.data.problems import Messages
from grpo.rewards.reasoning import has_channels

_QUESTION = {"role": "user", "content": "what_was_asked"}
_REPLY = {"role": "assistant", "content": "what_was_said"}


def declared_stop_ids(folder: Path) -> set[int]:
    files = (folder / "config.json", folder / "generation_config.json")
    return {stop for file in files if file.exists() for stop in stop_ids_in(json.loads(file.read_bytes()))}


def stop_ids_in(config: Mapping[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [stop for stop in (ids if isinstance(ids, list) else [ids]) if stop is not None]


def ends_of_turn(render: Callable[[Messages], str], added_tokens: Collection[str]) -> set[str]:
    """What a template writes after a reply, both where the conversation ends there and where it goes on."""
    try:
        whole = render([_QUESTION, _REPLY]), render([_QUESTION, _REPLY, _QUESTION])
    except Exception:  # A template is a program, and may raise anything.
        return set()
    at_the_end, in_between = (text.partition(_REPLY["content"])[2].lstrip() for text in whole)
    last, followed = (_leading_tokens(text, added_tokens) for text in (at_the_end, in_between))
    if last and in_between.startswith(at_the_end):
        return {last[-1]}  # Earlier tokens only close a part of the reply, such as its reasoning.
    # gpt-oss ends an earlier turn with the same token as its reasoning.
    return {*last[:1], *([] if has_channels(whole[0]) else followed[:1])}


def _leading_tokens(text: str, tokens: Collection[str]) -> list[str]:
    present = sorted((token for token in tokens if token.strip() and token in text), key=len, reverse=True)
    any_token = "|".join(map(re.escape, present))
    return re.findall(any_token, run[0]) if present and (run := re.match(f"(?:{any_token})+", text)) else []
