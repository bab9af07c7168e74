"""`sft`, distillation, the entropy bonus and custom functions against plain references, on both trainers."""

import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch

from gpu.preflight.method_trial import try_method
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.step import train_step
from gpu.workers.backends import new_teacher, new_trainer
from gpu.workers.ranks import Ranks
from grpo.algorithm.batch import worker_shares
from grpo.algorithm.method_code import MethodCode
from grpo.algorithm.rollouts import Assignment, GroupId
from grpo.config.user_code import CodeReader
from grpo.data.demonstrations import demonstration_group
from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from tests.gpu.test_trainer import as_sampled, relative_gap
from tests.support import methods
from tests.support.models import byte_tokenizer, save_tiny_model
from tests.support.needs import DEVICES, long, require_module
from tests.support.parts import made_up_groups, plain_logprobs, plain_model, plan_for
from tests.support.ranks import arrays, plan_for_ranks

MINE = "tests.support.methods"
CASES = {
    "sft": ["algorithm.name=sft"],
    "distill": ["algorithm={name: distill, reward_weight: 0}", "teacher.name=other", "rollout.temperature=0.7"],
    "teacher and rewards": ["algorithm={reward_weight: 2, teacher_weight: 0.3}", "teacher.name=other"],
    "entropy": ["algorithm.entropy_bonus=0.4", "rollout.temperature=0.7"],
    "custom": [f"algorithm.loss={MINE}:of_the_whole_completion", f"algorithm.advantage={MINE}:by_place_and_length"],
}
# Without clipping or momentum, AdamW's first moment is the gradient. With a rate of zero, the weights stay.
OPTIMIZER = "optimizer={lr: 0, betas: [0, 0.9], max_grad_norm: null}"


def with_code(plan):
    return replace(plan, method_code=MethodCode.read(plan.recipe.algorithm, CodeReader(Path())))


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    return save_tiny_model("qwen3", tmp_path_factory.mktemp("teacher"), seed=1)


def reference_loss(case, model, teacher, groups):
    """One plain sequence at a time."""
    temperature, losses = 0.7 if case in ("distill", "entropy") else 1.0, []
    for group in groups:
        scored = [c for c in group.completions if c.score.total is not None]
        rewards, lengths = torch.tensor([(c.score.total, c.loss_mask.sum()) for c in scored], dtype=torch.float32).T
        found = methods.by_place_and_length(rewards, lengths) if case == "custom" else methods.grpo_advantage(rewards)
        advantages = dict(zip(scored, found, strict=True))
        for c in scored if case in ("entropy", "custom") else group.completions:
            logits = model(torch.tensor([[*group.prompt_ids, *c.ids]]).long()).logits[0, len(group.prompt_ids) - 1 : -1]
            policy, ids = torch.distributions.Categorical(logits=logits / temperature), torch.tensor(c.ids).long()
            mask, advantage = torch.from_numpy(c.loss_mask), advantages.get(c, 0.0)
            logprobs, entropy = policy.log_prob(ids)[mask], policy.entropy()[mask]
            # The gradient of this square is the sampled estimate of the reverse KL divergence's.
            kl = (logprobs - plain_logprobs(teacher, group.prompt_ids, c.ids, temperature).detach()[mask]) ** 2 / 2
            own = {
                "sft": -logprobs,
                "distill": kl,
                "teacher and rewards": -2 * advantage * logprobs + 0.3 * kl,
                "entropy": -advantage * logprobs - 0.4 * entropy,
                "custom": methods.of_the_whole_completion(logprobs, advantage, entropy),
            }
            losses.append(own[case])
    return (
        torch.cat(losses).mean() if case in ("sft", "distill") else torch.stack([one.mean() for one in losses]).mean()
    )


def _gradients(own, folder, teacher_folder, plans, groups):
    found = []
    for plan in plans:
        trainer, shares = new_trainer(folder, plan, own), worker_shares(groups, plan.recipe)[own.rank]
        if plan.teacher:  # Each of its ranks needs the groups that the trainer beside it gets.
            shares = [new_teacher(teacher_folder, plan, own).scored(shares[0])]
        for trainer.microbatch_tokens in (1, 30, 4096):
            train_step(trainer, shares, 1, plan)
            found.append(
                arrays((n[8:], t) for n, t in trainer.snapshot().optimizer.items() if n.startswith("exp_avg/"))
            )
    return found


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("workers", "trainer"),
    [
        (3, "backend: fsdp"),
        (2, "backend: megatron, megatron: {tensor_parallel: 2}"),
        long(2, "backend: megatron, megatron: {context_parallel: 2}"),
    ],
)
def test_each_methods_gradient_is_the_plain_one_at_any_microbatch_size(
    tiny, teacher_folder, on_ranks, workers, trainer, device
):
    if "megatron" in trainer:
        require_module("megatron")
    folder, groups = tiny("qwen3"), made_up_groups()
    groups[0].completions[3].loss_mask[4:9] = False
    settings = [OPTIMIZER, f"trainer={{workers: {workers}, {trainer}}}"]
    plans = []
    for case, own in CASES.items():
        lenient = ["algorithm.max_logprob_gap=99"] * (case != "sft")
        plan = with_code(plan_for_ranks(workers, folder, *settings, *own, *lenient, device=device))
        plans.append(replace(plan, teacher=plan.architecture if plan.recipe.teacher else None))
    shares = on_ranks(workers, device, _gradients, folder, teacher_folder, plans, groups)
    gradients = [
        {name: torch.from_numpy(g) for share in ranks for name, g in share.items()}
        for ranks in zip(*shares, strict=True)
    ]
    for at, case in enumerate(CASES):
        model = plain_model(folder)
        reference_loss(case, model, plain_model(teacher_folder), groups).backward()
        assert max(relative_gap(gradient, model) for gradient in gradients[3 * at : 3 * at + 3]) < 1e-4, case


def _weights_after_two_steps(folder, *settings):
    plan = with_code(plan_for(folder, "optimizer={lr: 1e-2, eps: 1e-3}", "algorithm.max_logprob_gap=99", *settings))
    trainer = FsdpTrainer(folder, plan)
    (shares,) = worker_shares(as_sampled(made_up_groups(), trainer), plan.recipe)
    metrics = [train_step(trainer, shares, step, plan) for step in (1, 2)]
    return torch.cat([weight.detach().flatten() for _, weight in trainer.weights()]), metrics[0], trainer


def test_grpo_written_as_custom_functions_gives_the_built_in_ones_weights(tiny):
    usual = "algorithm={updates: 2, passes: 2, kl: 0.1, importance_cap: 1.5}"
    theirs, metrics, trainer = _weights_after_two_steps(tiny(), usual)
    ours, *_ = _weights_after_two_steps(
        tiny(), usual, f"algorithm={{loss: '{MINE}:grpo_loss', advantage: '{MINE}:grpo_advantage'}}"
    )
    start = torch.cat([weight.detach().flatten() for _, weight in FsdpTrainer(tiny(), plan_for(tiny())).weights()])
    assert metrics["clip_fraction"] > 0 and trainer.optimizer.updates == 8
    assert (ours - theirs).norm() < 1e-3 * (theirs - start).norm()


def test_a_second_pass_is_held_to_the_policy_from_before_the_first(tiny):
    plan = plan_for(tiny(), "algorithm.passes=2", "optimizer={lr: 1e-2, betas: [0, 0.9], max_grad_norm: null}")
    twice, once = FsdpTrainer(tiny(), plan), FsdpTrainer(tiny(), plan)
    groups = as_sampled(made_up_groups(), once)
    train_step(twice, [groups], 1, plan)
    for old in (None, {c: c.logprobs for group in groups for c in group.completions}):
        once.accumulate(groups, old)
        update = once.apply(1e-2)
    assert update.clip_fraction > 0
    for (_, ours), (_, theirs) in zip(twice.weights(), once.weights(), strict=True):
        torch.testing.assert_close(ours, theirs)


def test_a_teacher_with_a_narrower_output_layer_gives_the_students_padding_no_chance(tiny, tmp_path):
    narrow, (group, *_) = save_tiny_model("llama", tmp_path, vocab_size=260), made_up_groups()
    group.completions[2].ids[3] = 270
    plan = replace(plan_for(tiny(), "teacher.name=other"), teacher=plan_for(narrow).architecture)
    (scored,) = new_teacher(narrow, plan, Ranks()).scored([group])
    expected = plain_logprobs(plain_model(narrow), group.prompt_ids, group.completions[2].ids[:3]).detach()
    np.testing.assert_allclose(scored.completions[2].teacher_logprobs[:4], [*expected, -30], atol=1e-4)


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("loss", "one_number", r"must return a tensor of shape \(1,\), with a loss for each token"),
        ("loss", "detached", "has no gradient"),
        ("loss", "misspelt", "has a parameter `logprob`.*Did you mean `logprobs`"),
        ("loss", "with_reference", "needs `algorithm.kl` above 0"),
        ("loss", "absent", "has no function `absent`"),
        ("advantage", "unguarded", r"gives \[nan.* for the rewards \[1.0, 1.0"),
    ],
)
def test_a_faulty_function_is_found_on_a_made_up_batch(tiny, key, function, message):
    plan = with_code(plan_for(tiny(), f"algorithm.{key}={MINE}:{function}"))
    with pytest.raises(BadInput, match=message):
        try_method(plan.method_code, plan.recipe)


def test_the_sft_loss_is_trls_on_the_same_conversations(tmp_path):
    import datasets
    from trl import SFTConfig, SFTTrainer

    folder = save_tiny_model("llama", tmp_path / "model", attention_dropout=0.0)
    tokenizer = byte_tokenizer((files("trl") / "chat_templates" / "llama3_training.jinja").read_text())
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]}
    )
    tokenizer.save_pretrained(folder)
    said = [["Hi", "Hello there."], ["2 + 2?", "4", "And 3 + 3?", "That is 6."], ["Say more.", "More. " * 9 + "Done."]]
    rows = [
        {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(own)]}
        for own in said
    ]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = SFTConfig(str(tmp_path / "trl"), assistant_only_loss=True, use_cpu=True, bf16=False, report_to=[])
    data = datasets.Dataset.from_list(rows)
    theirs = SFTTrainer(plain_model(folder), config, train_dataset=data, eval_dataset=data, processing_class=tokenizer)

    settings, plan = Data(train=str(file)), plan_for(folder, "algorithm.name=sft")
    problems, ours = load_splits(settings, with_replies=["train"]).train, Tokenizer(folder, settings)
    groups = [
        demonstration_group(Assignment(GroupId(1, 0, at), at, one, 0), ours, 0) for at, one in enumerate(problems)
    ]
    loss = train_step(FsdpTrainer(folder, plan), [groups], 1, plan)["loss"]
    assert loss == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-5)
