"""Loss and gradient against TRL's own code, on a batch whose ratios lie on both sides of the clip."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer, RLOOTrainer

from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.batch import worker_shares
from tests.gpu.test_trainer import relative_gap
from tests.support.needs import DEVICES
from tests.support.parts import made_up_groups, plain_logprobs, plain_model, plan_for

REWARDS = ((1, 0, 0.5, 0), (0, 0, 0, 1), (1, 1, 1, 1), (0.2, 0.9, 0, 0.5))
# Ours, and the same in the words of TRL's GRPOConfig.
CASES = {
    "{name: grpo}": {},
    "{name: grpo, kl: 0.3, scale: batch}": {"beta": 0.3, "scale_rewards": "batch"},
    "{name: grpo, kl: 0.3, kl_corrected: true}": {"beta": 0.3, "use_bias_correction_kl": True},
    "{name: grpo, importance_cap: 1.2}": {"use_vllm": True, "vllm_importance_sampling_clip_max": 1.2},
    "{name: dr_grpo}": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "{name: dapo}": {"loss_type": "dapo", "epsilon_high": 0.28},
    "{name: gspo}": {"importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
    "{name: gspo, clip: 0.05}": {"importance_sampling_level": "sequence", "epsilon_low": 0.05, "epsilon_high": 4e-4},
    "{name: cispo}": {"loss_type": "cispo", "epsilon_high": 5.0},
    "{name: rloo}": {"trainer": RLOOTrainer, "scale_rewards": "leave one out"},
}
DEFAULTS = {
    **{"trainer": GRPOTrainer, "loss_type": "grpo", "scale_rewards": "group", "importance_sampling_level": "token"},
    **{"epsilon_low": 0.2, "epsilon_high": 0.2, "beta": 0.0, "use_bias_correction_kl": False, "delta": None},
    **{"use_vllm": False, "vllm_importance_sampling_correction": True, "vllm_importance_sampling_clip_min": None},
    **{"vllm_importance_sampling_mode": "token_truncate", "off_policy_mask_threshold": None, "top_entropy_quantile": 1},
    **{"current_gradient_accumulation_steps": 1, "steps_per_generation": 1, "max_completion_length": 24},
    **{"aux_loss_enabled": False, "_entropy_bonus_enabled": False},
}


def in_their_order(updates):
    return sorted((group for update in updates for group in update), key=lambda group: group.id)


def trl_advantages(scale):
    """TRL computes them in the middle of generation, so this follows its formulas."""
    rewards = torch.tensor(REWARDS)
    if scale == "leave one out":
        return (rewards - (rewards.sum(1, keepdim=True) - rewards) / 3).flatten()
    divisor = {"group": rewards.std(1, keepdim=True) + 1e-4, "batch": rewards.std() + 1e-4, "none": 1}[scale]
    return ((rewards - rewards.mean(1, keepdim=True)) / divisor).flatten()


def trl_loss(settings, current, old, reference, sampled):
    def padded(rows):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    mask, trainer = padded([torch.ones(len(row)) for row in current]), SimpleNamespace(**DEFAULTS | settings)
    trainer.args, trainer.model = trainer, SimpleNamespace(training=True)
    trainer._metrics = {"train": defaultdict(list)}
    trainer.accelerator = SimpleNamespace(num_processes=1, device="cpu", gather=lambda x: x, reduce=lambda x, **_: x)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (padded(current), mask, None)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask) | {
        "advantages": trl_advantages(trainer.scale_rewards),
        "ref_per_token_logps": padded(reference),
        "sampling_per_token_logps": padded(sampled),
        "num_items_in_batch": mask.sum(),
        "old_per_token_logps": padded(old),
        "old_logps": padded(old).sum(1),
    }
    return trainer.trainer._compute_loss(trainer, None, inputs), trainer._metrics["train"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algorithm", CASES)
def test_loss_and_gradient_are_trls_at_any_microbatch_size(tiny, algorithm, device):
    plan = plan_for(tiny(), f"algorithm={algorithm}", device=device)
    trainer, model, base = FsdpTrainer(tiny(), plan), plain_model(tiny()), plain_model(tiny())
    with torch.no_grad():
        for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
            ours.copy_(theirs.mul_(1.1))
    groups, rng = in_their_order(worker_shares(made_up_groups(REWARDS), plan.recipe)[0]), np.random.default_rng(1)
    pairs = [(group.prompt_ids, c) for group in groups for c in group.completions]
    reference = [plain_logprobs(base, prompt, c.ids).detach() for prompt, c in pairs]

    for noise in (0.0, 1.2 if "cispo" in algorithm else 0.3):
        current = [plain_logprobs(model, prompt, c.ids) for prompt, c in pairs]
        old = [row.detach().numpy() + rng.normal(0, noise, len(row)).astype(np.float32) for row in current]
        for (_, completion), row in zip(pairs, old, strict=True):
            completion.logprobs[:] = row + rng.normal(0, 0.3, len(row))
        model.zero_grad()
        loss, metrics = trl_loss(CASES[algorithm], current, old, reference, [c.logprobs for _, c in pairs])
        loss.backward()
        sides = [values[0] for key, values in metrics.items() if key.endswith(("low_mean", "high_mean", "clip_ratio"))]
        assert {share > 0 for share in sides} == {noise > 0}

        for trainer.microbatch_tokens in (1, 30, 4096):
            trainer.accumulate(groups, {c: row for (_, c), row in zip(pairs, old, strict=True)} if noise else None)
            assert (
                relative_gap(
                    {n: g.cpu() / trainer.stats.divisor for n, g in trainer.optimizer.gradients().items()}, model
                )
                < 1e-4
            )
            update = trainer.apply(0.0)
            assert update.loss == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
            if plan.recipe.algorithm.method.ratio == "token" and "cispo" not in algorithm:
                assert update.clip_fraction == pytest.approx(sum(sides))


def test_with_top_p_the_policy_is_truncated_and_the_kl_term_is_not(tiny):
    plan = plan_for(tiny(), "algorithm.kl=0.3", "rollout={top_p: 0.8, temperature: 0.7}")
    trainer, model, base = FsdpTrainer(tiny(), plan), plain_model(tiny()), plain_model(tiny())
    with torch.no_grad():
        for ours, theirs in zip(trainer.model.parameters(), model.parameters(), strict=True):
            ours.copy_(theirs.mul_(1.1))
    groups, losses = made_up_groups(REWARDS), []
    pairs = [(group.prompt_ids, c) for group in groups for c in group.completions]
    for (prompt, c), advantage in zip(pairs, trl_advantages("group"), strict=True):
        for at in range(len(c.ids)):  # The likeliest tokens, which are surely in the nucleus.
            c.ids[at] = model(torch.tensor([[*prompt, *c.ids[:at]]]).long()).logits[0, -1].argmax()
        gap = plain_logprobs(base, prompt, c.ids, 0.7).detach() - plain_logprobs(model, prompt, c.ids, 0.7)
        losses.append((-advantage * plain_logprobs(model, prompt, c.ids, 0.7, 0.8) + 0.3 * (gap.exp() - gap)).mean())
    torch.stack(losses).mean().backward()
    trainer.accumulate(groups)
    assert relative_gap({n: g / trainer.stats.divisor for n, g in trainer.optimizer.gradients().items()}, model) < 1e-4
