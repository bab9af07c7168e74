"""512 ranks and 512 groups of the `qwen3-235b` recipe's shapes. It counts, and does not time."""

import pytest

from benchmarks.scale.measurement import measure

pytestmark = pytest.mark.slow

RANKS = GROUPS = 512
COMPLETIONS = GROUPS * 32


def test_little_passes_through_the_flow_however_long_the_completions_are(prefect_server, tmp_path):
    # Step 1 also has the run's first refit, so it is the largest.
    short, long = (measure(tmp_path / str(tokens), RANKS, GROUPS, tokens) for tokens in (16, 1024))
    for found, tokens in ((short, 16), (long, 1024)):
        assert (found.metrics[0]["tokens"], found.metrics[0]["reward/mean"]) == (COMPLETIONS * tokens, 11 / 32)
        assert 50 * COMPLETIONS < found.bytes[1] < 10**6 + 200 * COMPLETIONS
        refit = found.calls[1, "refit"]
        assert (len(refit), max(refit.values())) == (2 * RANKS, 3)
    # How many groups a scorer reports at once is up to chance, and a larger count takes a byte more.
    assert long.bytes[1] < 1.05 * short.bytes[1]
