"""The correction for the policy that sampled a token, which is apart from PPO's clip."""

import math

import numpy as np
import pytest
import torch

from gpu.trainers.head_loss import backward_through_head
from grpo.algorithm.loss import TokenLogprobs, token_targets
from grpo.algorithm.objective import Objective
from grpo.algorithm.rollouts import Completion
from grpo.algorithm.settings import Algorithm

# The trainer's probability over the generator's. The first completion's third token is an observation.
RATIOS = [[1.5, 3.0, 9.0, 0.4], [0.8, 1.1]]
MASKS = [[True, True, False, True], [True, True]]
MEANS = 1.8 ** (1 / 3), math.sqrt(0.88)


@pytest.mark.parametrize("is_first_update", [True, False])
@pytest.mark.parametrize("chunk", [1, 4, 6])
@pytest.mark.parametrize(
    ("ratio", "outliers", "cap", "weights"),
    [
        ("token", "truncate", 2, [1.5, 2, 0, 0.4, 0.8, 1.1]),
        ("token", "mask", 2, [1.5, 0, 0, 0, 0.8, 1.1]),
        ("sequence", "truncate", 2, [MEANS[0], MEANS[0], 0, MEANS[0], MEANS[1], MEANS[1]]),
        ("sequence", "mask", 1.1, [0, 0, 0, 0, MEANS[1], MEANS[1]]),
        ("product", "truncate", 1.5, [1.5, 1.5, 0, 1.5, 0.88, 0.88]),
        ("product", "mask", 1.5, [0, 0, 0, 0, 0.88, 0.88]),
    ],
)
def test_each_token_gets_its_weight_however_the_loss_is_cut_up(ratio, outliers, cap, weights, chunk, is_first_update):
    """Ratios far outside the clip keep their gradient, as the clip is around the old policy and not the generator."""
    algorithm = Algorithm(importance_cap=cap, importance_ratio=ratio, importance_outliers=outliers)
    completions = [
        Completion(np.zeros(len(own), np.int32), -3 - np.log(own, dtype=np.float32), np.array(mask), "", False)
        for own, mask in zip(RATIOS, MASKS, strict=True)
    ]
    objective = Objective([], dict.fromkeys(completions, 1.0), {c: np.float32(c.loss_mask) for c in completions}, 1, 5)
    old = None if is_first_update else {c: np.full(len(c.ids), -3, np.float32) for c in completions}
    targets = token_targets(completions, objective, old, None, torch.device("cpu"))
    chunks, logprobs = [slice(at, at + chunk) for at in range(0, 6, chunk)], torch.full((6,), -3.0)
    gradient, *_ = backward_through_head(
        lambda own, _: TokenLogprobs(own, own), chunks, logprobs, logprobs, targets, algorithm
    )
    assert (-gradient).tolist() == pytest.approx(weights, rel=1e-5)


def test_a_setting_of_the_correction_turns_it_on():
    assert Algorithm().in_force(uses_vllm=False, is_stale=False).importance_cap is None
    assert Algorithm(importance_outliers="mask").in_force(uses_vllm=False, is_stale=False).importance_cap == 2
