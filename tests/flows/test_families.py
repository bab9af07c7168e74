"""Every family in the table, from its maker's files to a published model."""

import json
import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints.journal.group_files import GroupReader
from gpu.models.megatron.acceptance import require_accepted
from gpu.trainers.fsdp import FsdpTrainer
from grpo.errors import BadInput
from tests.gpu.generator_checks import check_parity
from tests.gpu.test_trainer import gradient_of, relative_gap
from tests.gpu.test_vllm_generator import on_cpu  # noqa: F401
from tests.support.families import FAMILIES, WINDOW
from tests.support.needs import DEVICES, long, require_module
from tests.support.parts import made_up_groups, plain_logprobs, plain_loss, plain_model, plan_for
from tests.support.vllm_cpu import ENGINE_ON_CPU

# Towers, heads for multi-token prediction, and the keys of layers that share those of others.
UNUSED = r"vision|visual|projector|mtp\.|eh_proj"
SHARING = r"|layers\.[23]\.self_attn\.[kv]_"
ON_VLLM = [name for name, family in FAMILIES.items() if not family.no_vllm_on_cpu]
BRIDGED = ("gemma4-moe", "mistral3", "qwen3.5")
"""Those whose configs vLLM 0.26 reads in a way of its own."""


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_it_is_checked_trained_and_published_whole(project, grpoflow, family_model, name):
    family, ordinary = FAMILIES[name], family_model(name)
    given = ordinary.with_name("published")
    settings = [f"model.name={given}", "steps=2", "tools=tests.support.environments:add", "optimizer.weight_decay=0.1"]
    settings += ["rollout.prompts=2", "data.eval=null", "evaluate={}"]
    shown = " ".join(grpoflow("check", str(project.recipe), *settings).split())
    assert "groups packed as trees" in shown
    assert f"in the {family.tool_format} format" in shown if family.tool_format else "explained in the prompt" in shown
    assert ("dequantized into fp32 master weights" in shown) == (given != ordinary)

    project.flow(*settings)
    assert max(line["logprob_error"] for line in project.learning() if line["step"]) < 1.001
    journal, model = project.folder.rollouts, plain_model(ordinary)
    group = GroupReader(journal.folder).read(journal.entry(1).groups[0].location)
    for sampled in group.completions[:2]:
        expected = plain_logprobs(model, group.prompt_ids, sampled.ids).detach()
        np.testing.assert_allclose(sampled.logprobs, expected, atol=1e-3)

    published = project.path / "run" / "model"
    assert "is whole" in grpoflow("verify", str(published))
    before = {key: t for file in ordinary.glob("*.safetensors") for key, t in load_file(file).items()}
    after = load_file(published / "model.safetensors")
    assert {key: t.shape for key, t in after.items()} == {key: t.shape for key, t in before.items()}
    unchanged = {key for key, tensor in after.items() if torch.equal(tensor.float(), before[key].float())}
    idle = {key for key in after if re.search(UNUSED + SHARING * (name == "gemma4"), key)}
    assert idle <= unchanged and not [key for key in unchanged - idle if after[key].ndim > 1]
    assert ("AutoModelForImageTextToText" in (published / "README.md").read_text()) == bool(family.wrapper)
    config = json.loads((published / "config.json").read_text())
    assert config["architectures"] == json.loads((given / "config.json").read_text())["architectures"]
    assert "quantization_config" not in config


@pytest.mark.slow
def test_an_adapter_of_the_bare_language_model_starts_a_run_with_lora_of_its_own(project, inline, family_model):
    folder, ids = family_model("qwen3.5"), torch.arange(20)[None]
    bare = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapted = get_peft_model(bare, LoraConfig(target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False))
    adapted.save_pretrained(project.path / "adapter")
    project.flow(f"model.name={project.path / 'adapter'}", "model.lora.rank=2", "steps=2", "data.eval=null")
    merged = plain_model(project.path / "run" / "base-model")
    torch.testing.assert_close(merged(ids).logits, adapted.eval()(ids).logits, atol=1e-4, rtol=0)
    assert max(line["logprob_error"] for line in project.learning()) < 1.001


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_its_tree_gradient_equals_that_of_plain_sequences(family_model, name, device):
    folder, groups = family_model(name), made_up_groups()
    assert len(groups[-1].prompt_ids) > 2 * WINDOW
    plain_loss(model := plain_model(folder), groups).backward()
    trainer = FsdpTrainer(folder, plan_for(folder, "trainer.activation_checkpointing=true", device=device))
    assert trainer._packer.as_trees
    for trainer.microbatch_tokens in (40, 4096):
        assert relative_gap(gradient_of(trainer, groups), model) < 1e-4
        trainer.discard()


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_megatron_computes_what_transformers_does_or_refuses_it_by_name(family_model, on_ranks, name):
    require_module("megatron")
    folder, settings = family_model(name), ("trainer.backend=megatron", "generator.backend=megatron")
    if FAMILIES[name].on_megatron:
        on_ranks(1, "cpu", _check_megatron, folder, settings)
    else:
        with pytest.raises(BadInput, match=f"cannot run this model, which is a {FAMILIES[name].model_type}"):
            require_accepted(folder, plan_for(folder, *settings), (), is_worker=False)


def _check_megatron(_, folder, settings):
    check_parity(folder, "cpu", *settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name if name in BRIDGED else long(name) for name in ON_VLLM])
def test_vllm_has_parity_over_a_refit(family_model, on_cpu, name):  # noqa: F811
    replay = f"rollout.router_replay={'moe' in name}"
    on_cpu(check_parity, family_model(name), "cpu", "generator.backend=vllm", ENGINE_ON_CPU, replay)
