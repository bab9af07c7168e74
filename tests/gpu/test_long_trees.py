"""Trees that are longer than a run of attention, a window and a chunk of the delta rule."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.rollouts import Completion, Group, GroupId
from tests.support.models import save_tiny_model
from tests.support.parts import plain_logprobs, plain_model, plan_for

LENGTHS = st.integers(1, 4) | st.integers(60, 300)


@pytest.mark.parametrize("kind", ["qwen3.5", "gpt-oss", "wide window"])
def test_no_completion_sees_another_and_each_sees_its_prompt(family_model, tmp_path, kind):
    folder = save_tiny_model("sliding", tmp_path, sliding_window=130) if kind == "wide window" else family_model(kind)
    trainer, model, rng = FsdpTrainer(folder, plan_for(folder)), plain_model(folder), np.random.default_rng(0)

    def completion(length):
        return Completion(rng.integers(0, 200, length), np.zeros(length), np.ones(length, bool), "", False)

    @settings(max_examples=10)
    @given(st.lists(st.tuples(LENGTHS, st.lists(LENGTHS, min_size=1, max_size=3)), min_size=2, max_size=3))
    def check(shapes):
        groups = [
            Group(GroupId(1, 0, at), 0, "", rng.integers(0, 200, prompt), tuple(map(completion, lengths)))
            for at, (prompt, lengths) in enumerate(shapes)
        ]
        found = trainer.logprobs(groups)
        for group in groups:
            for one in group.completions:
                expected = plain_logprobs(model, group.prompt_ids, one.ids).detach()
                np.testing.assert_allclose(found[one], expected, atol=2e-4)

    check()
