"""512 ranks and 512 groups of the `qwen3-235b` recipe's shapes. It counts, and does not time."""

import pytest

from benchmarks.scale.measurement import measure
from tests.support.needs import long

pytestmark = pytest.mark.slow

RANKS = GROUPS = 512
GROUP = 32


def first_step(folder, ranks, groups, tokens):
    """Its bytes and its refit's calls. It also has the run's first refit, so it is the largest."""
    found = measure(folder / str(tokens), ranks, groups, tokens)
    assert (found.metrics[0]["tokens"], found.metrics[0]["reward/mean"]) == (groups * GROUP * tokens, 11 / 32)
    return found.bytes[1], found.calls[1, "refit"]


@pytest.mark.parametrize("tokens", [16, long(1024)])
def test_little_passes_through_the_flow_of_512_ranks(prefect_server, tmp_path, tokens):
    passed, refit = first_step(tmp_path, RANKS, GROUPS, tokens)
    assert 50 * GROUPS * GROUP < passed < 10**6 + 200 * GROUPS * GROUP
    assert (len(refit), max(refit.values())) == (2 * RANKS, 3)


def test_it_does_not_grow_with_the_completions(prefect_server, tmp_path):
    groups = 64
    (few, _), (many, _) = (first_step(tmp_path, 8, groups, tokens) for tokens in (16, 1024))
    # How many groups a scorer reports at once is up to chance, and a larger count takes a byte more.
    assert many - few < 10 * groups * GROUP
