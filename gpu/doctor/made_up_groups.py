"""Scored groups of random tokens, so that a trainer can be checked without a generator."""

import numpy as np

from gpu.doctor.tiny_model import BYTE_TOKENS
from gpu.doctor.tiny_recipe import NEW_TOKENS, PROMPT_TOKENS
from grpo.algorithm.rollouts import Completion, Group, GroupId, Score

# The first group needs a micro-batch of its own. The others are short enough to share one.
_PROMPT_LENGTHS = (PROMPT_TOKENS, 70, 5, 33)
_COMPLETION_LENGTHS = (1, 7, 15, NEW_TOKENS)
DISTINCT_GROUPS = len(_PROMPT_LENGTHS)


def made_up_groups(at_least: int = 1) -> list[Group]:
    """Repeats each distinct group equally often, so the mean gradient is the same for any number of trainers."""
    return [_group(slot) for slot in range(-(-at_least // DISTINCT_GROUPS) * DISTINCT_GROUPS)]


def _group(slot: int) -> Group:
    random = np.random.default_rng(slot % DISTINCT_GROUPS)

    def tokens(count: int) -> np.ndarray:
        return random.integers(BYTE_TOKENS, size=count, dtype=np.int32)

    completions = tuple(
        Completion(tokens(count), np.zeros(count, np.float32), np.ones(count, bool), "", False, Score(random.random()))
        for count in _COMPLETION_LENGTHS
    )
    return Group(GroupId(1, 0, slot), 0, "", tokens(_PROMPT_LENGTHS[slot % DISTINCT_GROUPS]), completions)
