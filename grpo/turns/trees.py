"""Joins the turns of a conversation into one completion, in which each reply keeps the context that it had."""

from collections.abc import Iterable

import numpy as np

from grpo.turns.unfinished import Tokens


def shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())


def as_tree(prompt: np.ndarray, turns: Iterable[tuple[np.ndarray, Tokens]]) -> tuple[Tokens, np.ndarray, np.ndarray]:
    """From each turn's context and reply to the tokens, the loss mask and the parents.

    A context adds only the ids that no earlier sequence begins with.
    """
    sequences, end = [(prompt, np.arange(len(prompt)))], len(prompt)
    tokens, masks, parents = Tokens(), [], []
    for context, reply in turns:
        found = ((shared_length(context, ids), places) for ids, places in sequences)
        shared, places = max(found, key=lambda pair: pair[0])
        read = context[shared:]
        unsampled = Tokens(read, np.zeros(len(read), np.float32), np.full(len(read), reply.versions[0]))
        tokens, count = tokens.followed_by(unsampled).followed_by(reply), len(read) + len(reply.ids)
        places, end = np.r_[places[:shared], end : end + count], end + count
        sequences.append((np.concatenate([context, reply.ids]), places))
        masks.append(np.arange(count) >= len(read))
        parents.append(np.r_[-1, places][shared:-1])
    return tokens, np.concatenate(masks), np.concatenate(parents).astype(np.int32)
