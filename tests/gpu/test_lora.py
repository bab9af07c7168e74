"""An adapter against PEFT's own training of it."""

import json
import shutil
from collections import ChainMap
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from checkpoints.publishing.delivery import publish_path
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.own_checkpoint import from_checkpoint
from checkpoints.rounding import compute_copy, rounded_without_bias
from checkpoints.store import read_manifest
from checkpoints.tensor_files import DcpFolder
from gpu.models.cpu_linear import packed_weights, use_cpu_kernels
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.lora import Adapter
from gpu.workers import ranks
from grpo.config.recipe import Lora, Publish
from grpo.errors import BadInput, Damaged
from tests.gpu.generator_checks import check_generator
from tests.support.needs import DEVICES
from tests.support.parts import (
    made_up_groups,
    plain_logprobs,
    plain_loss,
    plain_model,
    plan_for,
    trained_checkpoint,
    whole_gradient,
)
from tests.support.ranks import arrays

LORA = "model.lora={rank: 4, alpha: 6}"
KINDS = ["llama", "qwen3", "moe", "router-bias", "recurrent", "gpt2", "qwen2_vl"]


def published(checkpoint, folder, **settings):
    publish_path(checkpoint, str(folder), None, Publish(**settings))
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_with_kl_equals_pefts_own_and_there_is_no_second_model(tiny, tmp_path, kind, device):
    _, checkpoint = trained_checkpoint(tiny(kind), tmp_path, LORA)
    settings = (LORA, "algorithm.kl=0.3", "trainer={microbatch_tokens: 40, activation_checkpointing: true}")
    trainer = FsdpTrainer(tiny(kind), plan_for(tiny(kind), *settings, device=device))
    trainer.restore(checkpoint)
    adapter = published(checkpoint, tmp_path / "adapter", adapter=True)
    model = PeftModel.from_pretrained(plain_model(tiny(kind)), adapter, is_trainable=True).eval()
    plain_loss(model, made_up_groups(), reference=plain_model(tiny(kind)), kl=0.3).backward()
    trainer.accumulate(made_up_groups())
    found = {name: g.cpu() / trainer.stats.divisor for name, g in trainer.optimizer.gradients().items()}
    expected = {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)
    assert trainer.apply(0.0).kl > 1e-4
    assert trainer._reference is trainer._policy


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_holds_only_the_adapter_and_the_merged_model_gives_the_trainers_logprobs(tiny, tmp_path, kind):
    trainer, checkpoint = trained_checkpoint(tiny(kind), tmp_path, LORA)
    weights, state = (DcpFolder(checkpoint / part).described for part in ("weights", "optimizer"))
    assert all(".lora_" in name for name in (*weights, *state.keys() - {"updates"}))
    assert sum(t.numel() for t in weights.values()) == plan_for(tiny(kind), LORA).architecture.trained_parameters
    group, merged = made_up_groups()[0], plain_model(published(checkpoint, tmp_path / "merged"))
    ours = trainer.logprobs([group])[completion := group.completions[3]]
    np.testing.assert_allclose(plain_logprobs(merged, group.prompt_ids, completion.ids).detach(), ours, atol=1e-4)
    assert (
        np.abs(plain_logprobs(plain_model(tiny(kind)), group.prompt_ids, completion.ids).detach().numpy() - ours).max()
        > 0.05
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_small_changes_on_average_and_invents_none(dtype, device):
    weights = torch.randn(400, 500, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    assert torch.equal(rounded_without_bias(weights.float(), dtype), weights)
    eps = torch.finfo(dtype).eps
    for change in (eps / 20, -eps / 20):
        exact = weights.float() + change
        rounded = rounded_without_bias(exact, dtype)
        assert float((rounded.float() - weights.float()).mean()) == pytest.approx(change, rel=0.05)
        torch.testing.assert_close(rounded.float(), exact, rtol=eps, atol=1e-7)
        assert torch.equal(rounded.cpu(), rounded_without_bias(exact.cpu(), dtype))
        assert torch.equal(compute_copy(exact, dtype, "unbiased").cpu(), compute_copy(exact.cpu(), dtype, "unbiased"))


@pytest.mark.parametrize("route", ["plain", "widened", "packed", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_layer_in_bfloat16_keeps_a_small_change_and_gives_its_gradient(tiny, route):
    torch.manual_seed(0)
    model, device = plain_model(tiny()).bfloat16(), "cuda" if route == "cuda" else "cpu"
    adapter = Adapter(model.to(device), Lora(rank=4, alpha=8))
    if route in ("widened", "packed"):
        use_cpu_kernels(model, has_fast_bfloat16=route == "packed")
    layer = model.model.layers[0].mlp.up_proj
    a, b = layer.lora_A.default.weight, layer.lora_B.default.weight
    x = torch.randn(4, 500, a.shape[1]).to(device, torch.bfloat16)

    def output():
        with packed_weights(model) if route == "packed" else nullcontext():
            return layer(x)

    with torch.no_grad():
        base = output()
        b.normal_(std=1e-4 * float(base.std()))
        with adapter.turned_off():
            assert torch.equal(output(), base)
        found, exact = (output().float() - base).flatten(), (2 * x.float() @ a.float().T @ b.float().T).flatten()
    assert float(found @ exact / (exact @ exact)) == pytest.approx(1, abs=0.1)
    layer(x).backward(upstream := torch.randn_like(base))
    expected = 2 * upstream.flatten(0, 1).float().T @ x.flatten(0, 1).float() @ a.float().T
    assert (b.grad - expected).norm() < 0.02 * expected.norm()


def test_a_change_below_the_precision_of_bfloat16_reaches_the_generator_and_the_published_model(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base")
    start = {name: tensor.bfloat16() for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(start, base / "model.safetensors", {"format": "pt"})
    trainer, checkpoint = trained_checkpoint(
        base, tmp_path, "model.lora={rank: 4, alpha: 0.01}", "model.dtype=bfloat16"
    )

    def change(tensors):
        return torch.cat([(tensors[name].float() - weight.float()).flatten() for name, weight in start.items()])

    exact, rounded = (
        change(load_file(published(checkpoint, tmp_path / dtype, dtype=dtype) / "model.safetensors"))
        for dtype in ("float32", "bfloat16")
    )
    for found in (rounded, change(dict(trainer.weights()))):
        assert float(found @ exact / (exact @ exact)) == pytest.approx(1, abs=0.1)


def test_a_published_adapter_loads_and_a_damaged_one_is_known(tiny, tmp_path):
    trainer, checkpoint = trained_checkpoint(tiny(), tmp_path, LORA, "model.lora.targets=[q_proj, down_proj]")
    folder, ids = published(checkpoint, tmp_path / "adapter", adapter=True), torch.arange(9)[None]
    loaded = PeftModel.from_pretrained(plain_model(tiny()), folder)
    torch.testing.assert_close(loaded(ids).logits, trainer.model(ids).logits)
    assert require_loadable(folder) == 2 * 2 * 2
    manifest = read_manifest(checkpoint)
    for commit, name in ((None, None), ("0" * 40, "team/base")):
        manifest.model = manifest.model.model_copy(update={"commit": commit, "name": name or manifest.model.name})
        written = json.loads(from_checkpoint(checkpoint, manifest, adapter=True).written["adapter_config.json"])
        assert (written["base_model_name_or_path"], written["revision"]) == (name, commit)
    config = folder / "adapter_config.json"
    config.write_text(config.read_text().replace("q_proj", "k_proj"))
    with pytest.raises(Damaged, match="no tensors for"):
        require_loadable(folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("colocated", [True, False])
def test_the_torch_generator_follows_the_adapter(tiny, colocated, device):
    check_generator(tiny(), device, "model.lora.rank=4", f"generator.colocated={colocated or device == 'cuda'}")


def _two_updates(own, folder, plan, shares):
    trainer = FsdpTrainer(folder, plan, own)
    trainer.accumulate(shares[own.rank])
    trainer.apply(1e-2)
    trainer.accumulate(shares[own.rank])
    return arrays(whole_gradient(trainer).items()), arrays(trainer.weights())


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_three_workers_train_and_merge_the_same_adapter_as_one(tiny, on_ranks, kind, device):
    plan = plan_for(tiny(kind), LORA, "algorithm.kl=0.1", "optimizer.eps=1e-3", device=device)
    groups = made_up_groups()
    gradient, weights = _two_updates(ranks.Ranks(), tiny(kind), plan, [groups])
    results = on_ranks(3, device, _two_updates, tiny(kind), plan, [groups[1:], [], groups[:1]])
    torch.testing.assert_close(dict(ChainMap(*(share for share, _ in results))), gradient, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(results[0][1], weights, atol=1e-5, rtol=0)


def test_a_router_gets_no_adapter(tiny, tmp_path):
    trainer, _ = trained_checkpoint(tiny("linear-router"), tmp_path, LORA)
    assert {name.split(".")[5] for name in trainer.optimizer.masters} == {"self_attn"}


def test_layers_that_peft_refuses_are_refused_in_planning(tmp_path):
    AutoConfig.for_model("falcon_h1", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(BadInput, match=r"PEFT refuses it.*out_proj"):
        plan_for(tmp_path, LORA)
    assert plan_for(tmp_path, LORA, "model.lora.targets=[q_proj]").architecture.adapter_parameters


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((LORA, "model.lora.targets=[query]"), "no linear layer `query`. It has down_proj"),
        ((LORA, "trainer.backend=megatron"), "`model.lora` needs `trainer.backend: fsdp`"),
        (("model.lora.rank=0",), "model.lora.rank"),
        (("publish.adapter=true",), "`publish.adapter` needs `model.lora`"),
    ],
)
def test_what_cannot_be_is_refused(tiny, settings, message):
    with pytest.raises(BadInput, match=message):
        plan_for(tiny(), *settings)
