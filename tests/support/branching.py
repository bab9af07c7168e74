"""Made-up groups whose completions branch."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from grpo.algorithm.rollouts import Completion, Group, GroupId


@st.composite
def branching_groups(draw, lengths):
    """A branch goes on from any earlier token, or from none. Some completions are plain."""
    rng, prompt, completions = np.random.default_rng(0), draw(lengths), []
    for _ in range(draw(st.integers(1, 3))):
        parents = [*range(prompt - 1, prompt - 1 + draw(lengths))]
        for _ in range(branches := draw(st.integers(0, 2))):
            end = prompt + len(parents)
            parents += [draw(st.integers(-1, end - 1)), *range(end, end + draw(lengths) - 1)]
        ids, parents = rng.integers(0, 200, len(parents)), np.array(parents)
        completions.append(
            Completion(ids, np.zeros(len(ids)), parents >= 0, "", False, parents=parents if branches else None)
        )
    return Group(GroupId(1, 0, 0), 0, "", rng.integers(0, 200, prompt), tuple(completions))


def branched(group):
    """Every third token follows a random earlier one."""
    rng, prompt = np.random.default_rng(0), len(group.prompt_ids)

    def parents(count):
        return np.array([rng.integers(prompt + at) if at % 3 == 2 else prompt + at - 1 for at in range(count)])

    return replace(group, completions=tuple(replace(c, parents=parents(len(c.ids))) for c in group.completions))
