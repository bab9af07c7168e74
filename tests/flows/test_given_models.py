"""Models as people bring them: with a config that is out of date, beside an adapter, as an adapter, or untuned."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from flows.publication import publish
from gpu.models.megatron import acceptance
from grpo.errors import BadInput
from tests.flows.test_resume import interrupt
from tests.support.adapters import edit_json, logits, save_adapter
from tests.support.models import EOS, byte_tokenizer, save_tiny_model
from tests.support.needs import require_module
from tests.support.parts import plain_model
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

ONE_STEP = "steps=1", "data.eval=null"
UNTRAINED = *ONE_STEP, "optimizer.lr=0"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def warnings_of(project):
    return " ".join(event["message"] for event in project.folder.events.read() if event["event"] == "warning")


@pytest.mark.parametrize(
    "backends",
    [
        ["trainer.workers=2"],
        ["trainer.backend=megatron", "generator.backend=vllm", ENGINE_ON_CPU],
    ],
    ids=["sharded", "megatron and vllm"],
)
def test_the_tensors_decide_over_the_config_and_a_left_over_adapter(project, forked, monkeypatch, backends):
    require_module("megatron")
    monkeypatch.setattr(acceptance, "_megatrons_device", lambda: "cpu")
    folder = save_tiny_model("qwen3", project.path / "model")
    model = save_adapter(folder, folder).merge_and_unload()
    model.resize_token_embeddings(320, mean_resizing=False)
    model.save_pretrained(folder)
    edit_json(folder / "config.json", tie_word_embeddings=True, vocab_size=288)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    project.flow(f"model.name={folder}", "steps=2", "data.eval=null", "optimizer.lr=0", *backends)
    assert all(line["logprob_error"] < 1.001 for line in project.learning())
    torch.testing.assert_close(logits(plain_model(project.folder.model)), logits(model))
    config = json.loads((project.folder.model / "config.json").read_text())
    assert (config["tie_word_embeddings"], config["vocab_size"]) == (False, 320)
    assert all(cause in warnings_of(project) for cause in ("hold another", "320 rows", "adapter is not applied"))
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_tied_output_layer_may_be_stored_twice_and_an_untied_one_must_be_stored(project, inline, tiny):
    folder = shutil.copytree(tiny(), project.path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(BadInput, match=r"no output layer.*`tie_word_embeddings`"):
        project.flow(f"model.name={folder}")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, folder / "model.safetensors")
    project.flow(f"model.name={folder}", *ONE_STEP)
    trained = load_file(project.folder.model / "model.safetensors")
    assert trained["lm_head.weight"].equal(trained["model.embed_tokens.weight"])
    assert not (project.folder.path / "base-model").exists()


def test_a_token_without_an_embedding_is_refused_where_it_is_used(project, grpoflow):
    folder = save_tiny_model("llama", project.path / "model", vocab_size=258)
    tokenizer, check = byte_tokenizer(), ("check", str(project.recipe), f"model.name={folder}")
    tokenizer.add_tokens(["<answer>"])
    tokenizer.save_pretrained(folder)
    assert "neither read nor write these tokens of its tokenizer: <answer>" in grpoflow(*check)
    project.write_rows("train.jsonl", [{"prompt": "Well?"}, {"prompt": "Put it in <answer>."}])
    assert "row 2: its prompt has the token <answer> with the id 258" in " ".join(grpoflow(*check, status=2).split())
    save_tiny_model("llama", folder, vocab_size=100, pad_token_id=0)
    assert "probably another model's" in " ".join(grpoflow(*check, status=2).split())


def test_a_base_model_stops_at_its_templates_end_of_turn_and_so_does_what_is_published(project, inline):
    folder, tokenizer = save_tiny_model("llama", project.path / "model"), byte_tokenizer(CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    end = tokenizer.vocab["<|im_end|>"]
    project.flow(f"model.name={folder}", *ONE_STEP, "rollout={group: 32, max_new_tokens: 32}")
    replies = [c for group in project.folder.rollouts.read(1).groups for c in group.completions if end in c.ids]
    assert replies and all(list(c.ids).index(end) == len(c.ids) - 1 and not c.truncated for c in replies)
    assert GenerationConfig.from_pretrained(project.folder.model).eos_token_id == [EOS, end]


def test_a_run_starts_from_an_adapter_which_is_also_its_reference(project, grpoflow, tiny):
    adapted = save_adapter(tiny(), adapter := project.path / "sft", new_tokens=[f"<new-{n}>" for n in range(40)])
    assert "with that adapter merged" in grpoflow("check", str(project.recipe), f"model.name={adapter}")
    assert not project.folder.path.exists()
    project.flow(f"model.name={adapter}", *UNTRAINED, "algorithm.kl=0.1")
    assert project.learning()[0]["kl"] == pytest.approx(0, abs=1e-8)
    torch.testing.assert_close(logits(plain_model(project.folder.model)), logits(adapted))
    assert "<new-0>" in AutoTokenizer.from_pretrained(project.folder.model).vocab
    assert (
        "the local adapter `sft`, which came from the local model" in (project.folder.model / "README.md").read_text()
    )
    save_adapter(tiny(), adapter, r=2)
    with pytest.raises(BadInput, match=r"another `model\.name`: its content has changed"):
        project.flow(f"model.name={adapter}", *UNTRAINED, "algorithm.kl=0.1")


def test_a_new_adapter_on_a_given_one_resumes_without_it_and_is_published_as_one(project, inline, tiny):
    adapter = project.path / "sft"
    start = logits(save_adapter(tiny(), adapter, use_rslora=True, rank_pattern={"q_proj": 2}))
    lora = "model.lora={rank: 3, targets: [q_proj, up_proj]}"
    settings = f"model.name={adapter}", lora, "data.eval=null", "publish.adapter=true", "optimizer.lr=1e-2"
    project.flow(*settings, "publish.adapter=false", output="whole")
    interrupt(project, inline, "train", 3, *settings)
    shutil.rmtree(adapter)
    project.flow(*settings)
    joined, whole = peft.PeftModel.from_pretrained(plain_model(tiny()), project.folder.model), project.path / "whole"
    torch.testing.assert_close(logits(joined), logits(plain_model(whole / "model")), atol=1e-4, rtol=0)
    assert (logits(joined) - start).abs().max() > 0.1
    assert "nats a token" in project.folder.require_record().publications[0].proof

    project.flow(*settings, f"branch_from={project.folder.checkpoints.path(2)}", output="branch")
    shutil.rmtree(project.folder.path)
    project.flow(*settings, f"branch_from={project.folder.checkpoints.path(2)}", "steps=5", output="branch")
    assert (project.path / "branch" / "model" / "adapter_model.safetensors").exists()

    checkpoint = shutil.copytree(whole / "checkpoints" / "step-000004", project.path / "elsewhere" / "checkpoint")
    shutil.rmtree(whole)
    with pytest.raises(BadInput, match="from within its run folder"):
        publish(str(checkpoint), str(project.path / "out"))
