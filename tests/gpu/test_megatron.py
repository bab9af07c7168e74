"""The megatron trainer and generator against transformers and the fsdp trainer, between real processes."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from checkpoints.base_model import fetch_model
from checkpoints.publishing.export import export
from checkpoints.publishing.own_checkpoint import from_checkpoint
from checkpoints.saving import join_shares, write_share
from checkpoints.store import Manifest
from gpu.trainers.accumulation import Accumulation
from gpu.trainers.step import train_step
from gpu.workers.backends import new_generator, new_trainer
from gpu.workers.ranks import Ranks
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.batch import worker_shares
from grpo.algorithm.rollouts import Sampling
from grpo.data.tokenizer import Tokenizer
from grpo.planning.memory import GB
from grpo.planning.plan import Gpu, Hardware
from tests.gpu.generator_checks import check_generator, check_images, token_ids
from tests.gpu.test_images import groups_with_images
from tests.gpu.test_trainer import as_sampled
from tests.support.branching import branched
from tests.support.models import save_tiny_model
from tests.support.needs import DEVICES, require_fla, require_module
from tests.support.parts import assignments, made_up_groups, plain_logprobs, plain_model, plan_for, roll_out
from tests.support.ranks import arrays, plan_for_ranks

pytestmark = pytest.mark.slow

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "moe": ("moe", {}),
    "moe with a dense layer": ("moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "recurrent": ("recurrent", {"linear_num_value_heads": 4}),
    "five layers": ("llama", {"num_hidden_layers": 5}),
    "three experts": ("moe", {"num_experts": 3, "mlp_only_layers": [0]}),
    "one key head": ("qwen3", {"num_key_value_heads": 1}),
}
PUBLISHED = ("ministral", "qwen3.5", "qwen3.5-moe")


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny, family_model):
    require_module("megatron")
    plain = {
        name: save_tiny_model(kind, tmp_path_factory.mktemp(kind), varied=True, **changes)
        for name, (kind, changes) in MODELS.items()
    }
    plain["images"] = tiny("idefics3")
    return plain | {name: family_model(name) for name in PUBLISHED}


def split_plan(folder, workers, split, *settings, device="cpu"):
    if device == "cuda" and "linear_attention" in (folder / "config.json").read_text():
        require_fla()
        split += ", gdn_kernel_backend: torch" if split else "gdn_kernel_backend: torch"
    trainer = f"trainer={{backend: megatron, workers: {workers}, megatron: {{{split}}}}}"
    return plan_for_ranks(workers, folder, trainer, *settings, device=device)


def _logits_and_share(own, folder, plan, scratch):
    from megatron.core.tensor_parallel import gather_from_sequence_parallel_region

    trainer = new_trainer(folder, plan, own)
    network, ids = trainer.network, torch.arange(40, 120, device=plan.device)[None]
    hidden = gather_from_sequence_parallel_region(network.hidden_states(ids, ids[0] - 40, attention_mask=None))
    logits = network.own_logits(hidden).detach()
    write_share(trainer.snapshot(), scratch, own.rank)
    return logits[:, 0].float().cpu().numpy()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", list(MODELS)[:6])
def test_logits_match_transformers_and_publishing_returns_the_source(models, on_ranks, tmp_path, name, device):
    plan = split_plan(folder := models[name], 2, "tensor_parallel: 2", device=device)
    logits = np.concatenate(on_ranks(2, device, _logits_and_share, folder, plan, tmp_path / "saved"), axis=1)
    expected = plain_model(folder)(torch.arange(40, 120)[None]).logits[0].detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4 if device == "cpu" else 1e-3)
    draft = Manifest(
        step=1, metrics={}, evaluations={}, versions={}, model=fetch_model(str(folder)), recipe=plan.recipe
    )
    origin = from_checkpoint(tmp_path / "saved", join_shares(tmp_path / "saved", draft))
    export(origin, tmp_path / "model", plan.recipe.publish, owner=None)
    ours, theirs = (load_file(place / "model.safetensors") for place in (tmp_path / "model", folder))
    assert {n: t.numpy().tobytes() for n, t in ours.items()} == {n: t.numpy().tobytes() for n, t in theirs.items()}


# Without clipping or momentum, AdamW's first moment is the gradient.
LEARNING = (
    "algorithm={kl: 0.1, updates: 2, name: gspo}",
    "optimizer={lr: 1e-2, eps: 1e-3, betas: [0, 0.9], max_grad_norm: null, weight_decay: 0.1}",
    "trainer.microbatch_tokens=45",
)


OVERRIDES = (
    "{recompute_granularity: selective, recompute_modules: [core_attn, mlp], mlp_chunks_for_training: 2, "
    "bias_activation_fusion: true, deallocate_pipeline_outputs: true, num_layers_in_last_pipeline_stage: 1}"
)


def _step(own, folder, plan, groups, instalments=()):
    trainer = new_trainer(folder, plan, own)
    begun = Accumulation(trainer)
    for instalment in instalments:
        begun.add(*worker_shares(instalment, plan.recipe)[own.rank])
    metrics = train_step(trainer, worker_shares(groups, plan.recipe)[own.rank], 1, plan, begun)
    snapshot = trainer.snapshot()
    gradient = arrays((name, t) for name, t in snapshot.optimizer.items() if name.startswith("exp_avg/"))
    return metrics, gradient, arrays(trainer.weights()), sum(t.numel() for t in snapshot.weights.values())


TRAINED = [
    ("qwen2", 1, "", ""),
    ("llama 3", 2, "", ""),
    ("qwen2", 2, "tensor_parallel: 2, sequence_parallel: false", ""),
    ("llama 3", 2, "tensor_parallel: 2", "rollout={top_k: 200, top_p: 0.95, temperature: 0.8}"),
    ("one key head", 2, "tensor_parallel: 2", "trainer.activation_checkpointing=true"),
    ("one key head", 2, "context_parallel: 2", ""),
    ("five layers", 2, "pipeline_parallel: 2", ""),
    ("five layers", 3, "pipeline_parallel: 3", "trainer.activation_checkpointing=true"),
    ("moe", 2, "expert_parallel: 2", ""),
    ("moe", 2, "", ""),
    ("three experts", 2, "tensor_parallel: 2", ""),  # The two optimizers' shards meet inside an expert.
    ("recurrent", 2, "tensor_parallel: 2, expert_parallel: 2", ""),
    ("recurrent", 2, "context_parallel: 2", ""),
    ("qwen3.5", 2, "pipeline_parallel: 2", "trainer.activation_checkpointing=true"),
    ("qwen3.5-moe", 2, "tensor_parallel: 2, expert_parallel: 2", ""),
    ("images", 2, "tensor_parallel: 2", ""),
    ("images", 4, "pipeline_parallel: 2, context_parallel: 2", "model.freeze_vision=true"),
    ("ministral", 2, "context_parallel: 2", ""),
    ("llama 3", 4, "pipeline_parallel: 2", ""),
    ("five layers", 2, f"pipeline_parallel: 2, overrides: {OVERRIDES}", ""),
    ("moe", 8, "tensor_parallel: 2, context_parallel: 2, pipeline_parallel: 2, expert_parallel: 2", ""),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "workers", "split", "extra"), TRAINED)
def test_gradient_and_update_match_the_fsdp_trainers(models, on_ranks, name, workers, split, extra, device):
    folder, settings = models[name], (*LEARNING, *filter(None, [extra]))
    plain = plan_for(folder, *settings)
    groups = as_sampled(
        groups_with_images(folder) if name == "images" else made_up_groups(), new_trainer(folder, plain, Ranks())
    )
    metrics, gradient, weights, whole = _step(Ranks(), folder, plain, groups)
    found = on_ranks(
        workers, device, _step, folder, split_plan(folder, workers, split, *settings, device=device), groups
    )
    theirs = {name: values for _, share, _, _ in found for name, values in share.items()}
    assert theirs.keys() == gradient.keys()
    assert max(np.linalg.norm(theirs[n] - g) / (np.linalg.norm(g) + 1e-3) for n, g in gradient.items()) < 2e-3
    for their_metrics, _, their_weights, held in found:
        assert their_metrics == pytest.approx(metrics, rel=1e-3, abs=1e-5)
        torch.testing.assert_close(their_weights, weights, atol=2e-4, rtol=0)
        assert workers == 1 or held < 0.7 * whole


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "split"), [("llama 3", None), ("llama 3", "pipeline_parallel: 2"), ("moe", "expert_parallel: 2")]
)
def test_a_batch_in_instalments_gives_the_same_update_on_either_backend(models, on_ranks, name, split, device):
    folder, settings = models[name], (*LEARNING, "algorithm.updates=1")
    plain = plan_for(folder, *settings)
    groups = as_sampled(made_up_groups(), new_trainer(folder, plain, Ranks()))
    metrics, _, weights, _ = _step(Ranks(), folder, plain, groups)
    plan = plan_for(folder, *settings, "trainer.workers=2", device=device)
    plan = split_plan(folder, 2, split, *settings, device=device) if split else plan
    for theirs, _, their_weights, _ in on_ranks(2, device, _step, folder, plan, groups[3:], [groups[:1], groups[1:3]]):
        assert theirs == pytest.approx(metrics, rel=1e-3, abs=1e-5)
        torch.testing.assert_close(their_weights, weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_branching_completions_give_the_fsdp_trainers_update(models, on_ranks, device):
    folder, plain = models["recurrent"], plan_for(models["recurrent"], *LEARNING)
    groups = as_sampled([*map(branched, made_up_groups())], new_trainer(folder, plain, Ranks()))
    metrics, _, weights, _ = _step(Ranks(), folder, plain, groups)
    plan = split_plan(folder, 2, "context_parallel: 2", *LEARNING, device=device)
    for theirs, _, their_weights, _ in on_ranks(2, device, _step, folder, plan, groups):
        assert theirs == pytest.approx(metrics, rel=1e-3, abs=1e-5)
        torch.testing.assert_close(their_weights, weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_router_stays_as_it_is_while_bfloat16_weights_have_fp32_masters(models, on_ranks, device):
    folder, settings = models["moe"], ("model.dtype=bfloat16", "optimizer={lr: 1e-6, weight_decay: 0.1}")
    plan = split_plan(folder, 1, "freeze_router: true", *settings, device=device)
    (masters,) = on_ranks(1, device, _masters_after_an_update, folder, plan)
    moved = {
        name: np.abs(masters[name] - t.numpy()).max() for name, t in load_file(folder / "model.safetensors").items()
    }
    assert {name for name, by in moved.items() if not by} == {f"model.layers.{at}.mlp.gate.weight" for at in (0, 1)}
    assert max(moved.values()) < 2e-6


def _masters_after_an_update(own, folder, plan):
    trainer = new_trainer(folder, plan, own)
    trainer.accumulate(made_up_groups())
    trainer.apply(1e-6)
    return arrays(trainer.snapshot().weights.items())


def _generate(own, folder, plan):
    trainer = new_trainer(folder, plan, own)
    generator = new_generator(folder, plan, (), GroupRank(), trainer)
    return roll_out(generator, Tokenizer(folder, plan.recipe.data), assignments(), Sampling(4, 12, 0.9))


SAMPLED = [
    ("one key head", 2, "tensor_parallel: 2"),
    ("llama 3", 4, "pipeline_parallel: 2, context_parallel: 2"),
    ("moe", 4, "expert_parallel: 4"),
    ("recurrent", 2, "context_parallel: 2"),
    ("qwen3.5-moe", 2, "tensor_parallel: 2, expert_parallel: 2"),
    ("ministral", 1, ""),
    ("moe", 4, "tensor_parallel: 2, expert_parallel: 2, pipeline_parallel: 2"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "workers", "split"), SAMPLED)
def test_any_split_samples_what_the_torch_generator_does(models, on_ranks, name, workers, split, device):
    folder, settings = models[name], ("generator.max_batch=8", "rollout.group=4")
    expected, model = _generate(Ranks(), folder, plan_for(folder, *settings)), plain_model(folder)
    plan = split_plan(folder, workers, split, *settings, "generator.backend=megatron", device=device)
    for groups in on_ranks(workers, device, _generate, folder, plan):
        assert token_ids(groups) == token_ids(expected)
    for group in groups:
        for c in group.completions:
            np.testing.assert_allclose(
                c.logprobs, plain_logprobs(model, group.prompt_ids, c.ids, 0.9).detach(), atol=1e-3
            )


def test_every_cuda_case_can_be_planned_on_one_gpu(models, monkeypatch):
    card = Hardware(cores=16, gpu=Gpu("H100", 80 * GB, 79 * GB), has_bfloat16=True, has_vllm=True)
    monkeypatch.setattr("tests.support.parts.find_hardware", lambda: card)
    monkeypatch.setitem(globals(), "require_fla", lambda: None)
    cases = [(name, 2, "tensor_parallel: 2", "") for name in list(MODELS)[:6]]
    for name, workers, split, extra in (*cases, *TRAINED, *((*case, "generator.backend=megatron") for case in SAMPLED)):
        plan = split_plan(models[name], workers, split, *filter(None, [extra]), device="cuda")
        assert (plan.device, plan.request.trainer.slots) == ("cuda", workers)


def _check_generator(_, *arguments):
    check_generator(*arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_the_generator_follows_its_trainer(models, on_ranks, device):
    settings = ("trainer.backend=megatron", "generator.backend=megatron", "rollout.top_p=0.9")
    on_ranks(1, device, _check_generator, models["qwen3"], device, *settings)


def _check_images(_, *arguments):
    check_images(*arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_the_generator_sees_what_its_trainer_sees(models, on_ranks, device):
    on_ranks(
        1, device, _check_images, models["images"], device, "trainer.backend=megatron", "generator.backend=megatron"
    )


def _kernels(own, folder, plan):
    from megatron.core.ssm.gated_delta_net import gdn

    trainer = new_trainer(folder, plan, own)
    rule = trainer.network.module.decoder.layers[0].self_attention.kernel
    return trainer.settings, "torch" if rule is gdn.torch_chunk_gated_delta_rule else "other"


@pytest.mark.parametrize(
    ("split", "in_force", "called"),
    [("gdn_kernel_backend: torch, overrides: {moe_router_dtype: fp32}", "torch", "torch"), ("", "fla", "other")],
)
def test_gdn_kernels_are_those_given_or_megatrons_default(models, on_ranks, split, in_force, called):
    ((settings, rule),) = on_ranks(1, "cpu", _kernels, models["recurrent"], split_plan(models["recurrent"], 1, split))
    assert (settings["gdn_kernel_backend"], rule, settings["hidden_dropout"]) == (in_force, called, 0)
    assert settings.get("moe_router_dtype") == ("fp32" if split else None)
