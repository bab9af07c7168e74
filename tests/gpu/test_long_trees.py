"""Trees that are longer than a run of attention, a window and a chunk of the delta rule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.trainers.fsdp import FsdpTrainer
from tests.support.branching import branching_groups
from tests.support.models import save_tiny_model
from tests.support.parts import plain_model, plan_for, sampled_logprobs

LENGTHS = st.integers(1, 4) | st.integers(60, 300)


@pytest.mark.parametrize("kind", ["qwen3.5", "gpt-oss", "wide window", "as sequences"])
def test_each_token_sees_just_those_that_it_follows(family_model, tmp_path, kind):
    folder = family_model(kind) if " " not in kind else save_tiny_model("sliding", tmp_path, sliding_window=130)
    trainer, model = FsdpTrainer(folder, plan_for(folder)), plain_model(folder)
    trainer._packer.as_trees = kind != "as sequences"

    @settings(max_examples=10)
    @given(st.lists(branching_groups(LENGTHS), min_size=2, max_size=3))
    def check(groups):
        found = trainer.logprobs(groups)
        for group in groups:
            for one in group.completions:
                expected = sampled_logprobs(model, group, one).detach()
                np.testing.assert_allclose(found[one][one.loss_mask], expected, atol=2e-4)

    check()
