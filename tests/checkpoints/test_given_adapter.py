"""An adapter as `model.name` stands for the model that PEFT makes of it."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from checkpoints.base_model import fetch_model, with_weights
from checkpoints.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from checkpoints.pinned_model import pin
from checkpoints.safetensors_index import stored_tensors
from gpu.preflight.model_survey import read_architecture, survey_model
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput
from tests.support.adapters import edit_json, logits, save_adapter
from tests.support.models import save_tiny_model
from tests.support.parts import plain_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

NEW_TOKENS = [f"<new-{at}>" for at in range(40)]
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": ("llama", {}),
    "all linear layers": ("qwen2", {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "lora_dropout": 0.5}),
    "scaled by layer": ("qwen3", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 1}}),
    "DoRA": ("qwen3", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "experts": ("moe", {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}),
    "buffers": ("router-bias", {}),
    "whole norms": ("qwen3", {"modules_to_save": ["input_layernorm"]}),
    "on a tied output layer": ("llama", {"target_modules": ["q_proj", "lm_head"]}),
    "on a tied embedding": ("llama", {"target_modules": ["q_proj", "embed_tokens"]}),
    "a whole tied embedding": ("llama", {"modules_to_save": ENDS[:1]}),
    "a whole tied output layer": ("llama", {"modules_to_save": ENDS[1:]}),
    "new tokens, frozen": ("llama", {"new_tokens": NEW_TOKENS}),
    "new tokens, tied": ("llama", {"new_tokens": NEW_TOKENS, "modules_to_save": ENDS}),
    "new tokens, untied": ("qwen3", {"new_tokens": NEW_TOKENS, "modules_to_save": ENDS}),
    "new tokens, with LoRA on both ends": ("qwen3", {"new_tokens": NEW_TOKENS, "target_modules": ENDS}),
    "new tokens, with LoRA on a tied end": ("llama", {"new_tokens": NEW_TOKENS, "target_modules": ENDS[:1]}),
    "only new tokens, tied": ("llama", {"new_tokens": NEW_TOKENS, "trainable_token_indices": [41, 290]}),
    "some tokens": ("llama", {"trainable_token_indices": [41, 45]}),
    "with images": ("qwen2_5_vl", {}),
}  # fmt: skip


def surveyed(model, tmp_path, *overrides):
    return survey_model(model, load_recipe("quickstart", overrides), tmp_path / "scratch", has_images=True)


def merged(name, tmp_path, **options):
    model = with_weights(fetch_model(str(name), weights=False, **options))
    found = surveyed(model, tmp_path)
    folder = pin(model, tmp_path / "run", found.config_changes).folder
    assert found.architecture == read_architecture(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_merged_model_says_what_peft_says(tiny, tmp_path, kind):
    base, settings = tiny(KINDS[kind][0]), KINDS[kind][1]
    adapted = save_adapter(base, tmp_path / "adapter", **settings)
    folder = merged(tmp_path / "adapter", tmp_path)
    torch.testing.assert_close(logits(plain_model(folder)), logits(adapted), atol=2e-5, rtol=0)
    assert stored_tensors(folder).keys() - {"lm_head.weight"} == stored_tensors(base).keys() - {"lm_head.weight"}
    assert ("<new-0>" in AutoTokenizer.from_pretrained(folder).vocab) == ("new_tokens" in settings)


def test_a_change_below_the_step_of_bfloat16_is_kept(tmp_path):
    base = save_tiny_model("llama", tmp_path / "base", dtype=torch.bfloat16)
    adapted = save_adapter(base, tmp_path / "adapter", lora_alpha=0.01)
    change = (logits(adapted) - logits(plain_model(base))).norm()
    assert (logits(plain_model(merged(tmp_path / "adapter", tmp_path))) - logits(adapted)).norm() < change / 100


def test_the_base_is_found_on_the_hub_beside_the_adapter_or_by_the_setting(tiny, tmp_path, hub):
    base, adapter = shutil.copytree(tiny(), tmp_path / "models" / "base"), tmp_path / "out" / "sft"
    expected = logits(save_adapter(base, adapter))
    hub.files["team/base"] = {file.name: file.read_bytes() for file in base.iterdir()}
    places = [(adapter, "models/base", None), (adapter, "/gone", str(base)), (adapter, "team/base", None)]
    for at, (name, named, given) in enumerate([*places, ("team/sft", "team/base", None)]):
        edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=named)
        if name == "team/sft":
            hub.files[name] = {file.name: file.read_bytes() for file in adapter.iterdir()}
        torch.testing.assert_close(logits(plain_model(merged(name, tmp_path / str(at), base=given))), expected)


def without_a_factor(folder):
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    save_file(dict(list(tensors.items())[1:]), folder / ADAPTER_WEIGHTS)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"base_model_name_or_path": None}, "does not say which model it goes on. Set `model.base`"),
        ({"base_model_name_or_path": "/gone"}, "adapter for /gone, but there is no folder /gone. Set `model.base`"),
        ({"base_model_name_or_path": "./gone"}, "where it was trained. Set `model.base`"),
        ({"peft_type": "PREFIX_TUNING"}, "of the type PREFIX_TUNING"),
        ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS"),
        ({"init_lora_weights": "pissa"}, "began as pissa"),
        ({"r": 8}, "does not fit .* size mismatch"),
        ({"target_modules": ["q_proj"]}, "does not fit .*v_proj"),
        (without_a_factor, "does not fit .*lora_A"),
        (lambda folder: (folder / ADAPTER_WEIGHTS).rename(folder / "adapter_model.bin"), "Save it with safetensors"),
        (lambda folder: os.truncate(folder / ADAPTER_WEIGHTS, 500), "cut short"),
        (lambda folder: (folder / ADAPTER_CONFIG).write_text("[1]"), "cannot be read"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused_before_it_is_merged(tiny, tmp_path, damage, cause):
    save_adapter(tiny(), folder := tmp_path / "adapter")
    damage(folder) if callable(damage) else edit_json(folder / ADAPTER_CONFIG, **damage)
    with pytest.raises(BadInput, match=cause):
        surveyed(fetch_model(str(folder)), tmp_path)


def test_a_bias_that_cannot_be_merged_is_refused(tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "adapter", lora_bias=True)
    with pytest.raises(BadInput, match="`lora_bias` on a layer without"):
        surveyed(fetch_model(str(tmp_path / "adapter")), tmp_path)


def test_an_adapters_tokenizer_without_a_template_keeps_that_of_its_base(tiny, tmp_path):
    save_adapter(tiny(), tmp_path / "adapter", new_tokens=NEW_TOKENS)
    (tmp_path / "adapter" / "chat_template.jinja").unlink()
    assert AutoTokenizer.from_pretrained(merged(tmp_path / "adapter", tmp_path)).chat_template


@pytest.mark.parametrize("kind", ["DoRA", "whole norms", "experts"])
def test_only_plain_lora_can_be_published_together_with_a_new_adapter(tiny, tmp_path, kind):
    save_adapter(tiny(KINDS[kind][0]), tmp_path / "adapter", **KINDS[kind][1])
    with pytest.raises(BadInput, match="more than plain LoRA"):
        surveyed(fetch_model(str(tmp_path / "adapter")), tmp_path, "model.lora.rank=2", "publish.adapter=true")


def test_an_adapter_that_was_saved_into_its_base_is_applied_once_and_only_when_asked(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    expected = logits(save_adapter(folder, folder))
    with pytest.raises(BadInput, match=r"a newer adapter_model.safetensors.*`model.base`"):
        fetch_model(str(folder))
    torch.testing.assert_close(logits(plain_model(merged(folder, tmp_path, base=str(folder)))), expected)
    with pytest.raises(BadInput, match=r"`model\.base` is for an adapter"):
        fetch_model(str(tiny()), base=str(tiny()))
