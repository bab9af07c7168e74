"""What a run publishes is the model that it evaluated, and its card says how to use it."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checkpoints.publishing import proof, publishable
from checkpoints.publishing.receipt import read_receipt
from flows.publication import publish
from gpu.generators.torch_generator import TorchGenerator
from gpu.trainers.fsdp import FsdpTrainer
from grpo.errors import Damaged
from tests.support.models import save_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def small_updates(project):
    """As with real models: the files are bfloat16, and an update is far smaller than a step of that type."""
    base = save_tiny_model("llama", project.path / "base", dtype=torch.bfloat16)
    return f"model.name={base}", "optimizer.lr=3e-6", "steps=2", "data.eval=null"


def tensors(folder):
    return load_file(folder / "model.safetensors")


def kept_share(rounded, exact, base):
    def update(weights):
        return torch.cat([(weights[name].double() - base[name].double()).flatten() for name in base])

    return float(update(rounded) @ update(exact) / update(exact).square().sum())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_values_that_the_run_computed_with_are_published(project, inline, small_updates, monkeypatch, dtype):
    computed, snapshot = {}, FsdpTrainer.snapshot
    monkeypatch.setattr(FsdpTrainer, "snapshot", lambda self: computed.update(self.weights()) or snapshot(self))
    project.flow(*small_updates, f"model.dtype={dtype}")
    torch.testing.assert_close(tensors(project.folder.model), computed, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained(project.folder.model).dtype == getattr(torch, dtype)
    assert "nats a token from the trainer's" in project.folder.require_record().publications[0].proof

    for wanted in ("float32", "bfloat16"):
        publish(str(project.folder.path), str(project.path / wanted), dtype=wanted)
    share = kept_share(*(tensors(project.path / name) for name in ("bfloat16", "float32", "base")))
    assert share == pytest.approx(1, abs=0.15)


def test_a_model_too_large_to_load_is_proved_by_its_tensors(project, inline, small_updates, monkeypatch):
    project.flow(*small_updates, "publish.enabled=false")
    monkeypatch.setattr(proof, "memory_limit", lambda: 1000)
    arguments = str(project.folder.path), str(project.path / "out")
    assert re.search(r"kept (9|10)\d% of the update.*too large", publish(*arguments, dtype="bfloat16").proof)
    monkeypatch.setattr(publishable, "rounded_without_bias", lambda exact, dtype: exact.to(dtype))
    before = (project.path / "out" / "model.safetensors").read_bytes()
    with pytest.raises(Damaged, match=r"Rounding has left .* with \d\d?% of its update"):
        publish(*arguments, dtype="bfloat16")
    assert (project.path / "out" / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    "kind",
    [
        ["model.dtype=bfloat16", "optimizer.lr=3e-6"],
        ["model.lora.rank=4"],
        ["model.lora.rank=4", "publish.adapter=true"],
    ],
)
def test_a_checkpoint_that_does_not_hold_what_the_trainer_computed_is_not_published(project, inline, monkeypatch, kind):
    first, snapshot, apply = [], FsdpTrainer.snapshot, FsdpTrainer.apply
    monkeypatch.setattr(FsdpTrainer, "apply", lambda self, lr: first.append(snapshot(self)) or apply(self, lr))
    monkeypatch.setattr(FsdpTrainer, "snapshot", lambda self: first[0])
    with pytest.raises(Damaged, match="is not the one that was trained"):
        project.flow("steps=2", "optimizer.lr=1e-2", "data.eval=null", "rollout.top_p=0.9", *kind)
    assert not project.folder.model.exists()


def test_a_second_stage_in_bfloat16_starts_from_what_the_first_has_learned(project, inline, small_updates, monkeypatch):
    project.flow(*small_updates, output="first")
    first, loaded, stream = project.path / "first" / "model", {}, TorchGenerator.stream

    def note_weights(self, *arguments):
        loaded.update({} if loaded else {name: tensor.clone() for name, tensor in self.readable().items()})
        return stream(self, *arguments)

    monkeypatch.setattr(TorchGenerator, "stream", note_weights)
    apart = "model.dtype=bfloat16", "generator.colocated=false", "model.lora.rank=2", "steps=1"
    project.flow(*small_updates, f"model.name={first}", *apart)
    assert kept_share(loaded, tensors(first), tensors(project.path / "base")) == pytest.approx(1, abs=0.15)


SYSTEM, TEMPLATE = 'Say "so".\n```\nIt\'s {{ not }} a template.', "{{ n }}: {{ prompt }}\n"


@pytest.mark.parametrize(
    "settings",
    [
        [f"data.system_prompt={SYSTEM}", f"data.template={TEMPLATE}"],
        [f"data.system_prompt={SYSTEM}", "data.chat_template=false"],
        ["model.lora.rank=4", "publish.adapter=true", "data.train=chats.jsonl", "data.eval=chat.jsonl"],
        ["model.name=idefics3", f"data.system_prompt={SYSTEM}"],
    ],
    ids=["template", "plain text", "adapter and the rows' own system prompt", "vision"],
)
def test_the_cards_example_gives_the_reply_that_was_evaluated(project, inline, tiny, monkeypatch, capsys, settings):
    def chat(text):
        return {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}]}

    monkeypatch.chdir(project.path)
    project.write_rows("chats.jsonl", map(chat, "ab"))
    project.write_rows("chat.jsonl", [chat("Your question.")])
    project.write_rows("eval.jsonl", [{"prompt": "Your question.", "n": "Your n."}])
    project.flow("steps=1", *(f"model.name={tiny('idefics3')}" if "idefics3" in s else s for s in settings))
    card = (project.folder.model / "README.md").read_text()
    assert SYSTEM in card
    assert not any(str(tiny().parent).encode() in file.read_bytes() for file in project.folder.model.iterdir())
    example = re.search(r"(`{3,})python\n(.*?)\n\1\n", card, re.DOTALL)[2]
    monkeypatch.chdir(project.folder.model)
    capsys.readouterr()
    exec(example.replace("path/to/the/base/model", str(tiny())), names := {})
    (group,) = project.folder.evaluations.read(1).groups
    assert names["output"][0].tolist() == [*group.prompt_ids, *group.completions[0].ids]
    assert group.completions[0].text in capsys.readouterr().out


def test_the_base_models_penalties_are_not_published(project, inline):
    file = save_tiny_model("llama", project.path / "base") / "generation_config.json"
    plain = json.loads(file.read_text())
    file.write_text(json.dumps(plain | {"repetition_penalty": 1.1}))
    project.flow("steps=1", "data.eval=null", f"model.name={file.parent}")
    assert json.loads((project.folder.model / file.name).read_text()) == plain


def test_publishing_later_takes_its_defaults_from_the_runs_recipe(project, inline, hub):
    settings = "publish={to: 'hf://team/open', private: false, dtype: float16, shard_megabytes: 0.1}"
    project.flow("steps=1", "data.eval=null", settings)
    for path in (project.folder.path, project.folder.checkpoints.path(1)):
        publish(str(path), str(project.path / "out"))
        assert read_receipt(project.path / "out") == read_receipt(project.folder.model)
    assert publish(str(project.folder.path)).to == "hf://team/open"
    publish(str(project.folder.path), "hf://team/other")
    assert hub.private == {"team/open": False, "team/other": True}
