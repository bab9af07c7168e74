"""Splits a reply into its reasoning and its final part, by the marks that chat templates teach."""

import re
from typing import NamedTuple

# From the mark that opens reasoning to the one that closes it: Qwen's, Mistral's, Gemma's, Seed's, Cohere's, Kimi's.
_PAIRS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "\u25c1think\u25b7": "\u25c1/think\u25b7",
}
_ANY_MARK = re.compile("|".join(re.escape(mark) for pair in _PAIRS.items() for mark in pair))
# gpt-oss writes a series of messages, each in a channel.
_CHANNEL, _MESSAGE, _END = "<|channel|>", "<|message|>", "<|end|>"

MARKS = frozenset({*_PAIRS, *_PAIRS.values(), _CHANNEL, _MESSAGE, _END, "<|start|>"})


class Reading(NamedTuple):
    reasoning: str
    final: str
    """Empty if the reasoning was never closed."""


def split_reply(reply: str, begins_in_reasoning: bool = False) -> Reading:
    """`begins_in_reasoning`: the prompt ends inside a reasoning block. A lone closing mark implies the same."""
    if has_channels(reply):
        return _by_channel(reply)
    thoughts, start, is_open = [], 0, begins_in_reasoning
    for mark in _ANY_MARK.finditer(reply):
        thoughts.append(reply[start : mark.start()])
        start, is_open = mark.end(), mark[0] in _PAIRS
        start += len("thought") * (mark[0] == "<|channel>" and reply.startswith("thought", start))
    if not (thoughts or is_open):
        return Reading("", reply)
    # Only the text after the last reasoning block is final. Any text before that counts as reasoning.
    reasoning = "\n".join(filter(None, map(str.strip, [*thoughts, reply[start:] * is_open])))
    return Reading(reasoning, "" if is_open else reply[start:].strip())


def has_channels(text: str) -> bool:
    return _CHANNEL in text


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith((*_PAIRS, "<|channel>thought"))


def ends_in_reasoning(text: str, begins_in_reasoning: bool) -> bool:
    marks = _ANY_MARK.findall(text)
    return marks[-1] in _PAIRS if marks else begins_in_reasoning


def _by_channel(reply: str) -> Reading:
    messages = [piece.partition(_MESSAGE) for piece in reply.split(_CHANNEL)[1:]]
    texts = [(header.split()[:1], body.partition(_END)[0].strip()) for header, _, body in messages]
    reasoning = "\n".join(text for channel, text in texts if channel == ["analysis"])
    return Reading(reasoning, texts[-1][1] if texts[-1][0] != ["analysis"] else "")
