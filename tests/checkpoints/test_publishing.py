import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from checkpoints import files
from checkpoints.base_model import fetch_model
from checkpoints.publishing.delivery import publish_path
from checkpoints.publishing.destinations import destination
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.ownership import Claim
from checkpoints.run_folder import RunFolder
from checkpoints.safetensors_index import INDEX, stored_tensors
from checkpoints.space import require_space
from gpu.preflight import preflight
from grpo.config.recipe import Publish
from grpo.config.recipe_files import load_recipe
from grpo.data import hub_client
from grpo.errors import BadInput, Damaged, StorageFailed, Unavailable
from tests.support.hub import TOKEN
from tests.support.inline_cluster import probe_inline
from tests.support.models import save_tiny_model
from tests.support.parts import plain_model, trained_checkpoint

IDS = torch.arange(1, 30)[None]
SHARDED = Publish(shard_megabytes=0.1)


def publish(path, to, settings=SHARDED):
    return publish_path(path, str(to), None, settings)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def layout(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in stored_tensors(folder).items()}


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return trained_checkpoint(tiny(), tmp_path_factory.mktemp("trained"))[1]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "moe", "recurrent", "gpt2"])
def test_a_published_model_has_the_sources_form_and_the_trainers_logits(tiny, tmp_path, kind):
    trainer, checkpoint = trained_checkpoint(tiny(kind), tmp_path)
    publish(checkpoint, tmp_path / "model")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    assert layout(tmp_path / "model") == layout(tiny(kind))
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "model" / name).read_bytes() == (tiny(kind) / name).read_bytes()
    assert AutoTokenizer.from_pretrained(tmp_path / "model").chat_template
    logits = plain_model(tmp_path / "model")(IDS).logits
    torch.testing.assert_close(logits, trainer.model(IDS).logits, atol=1e-4, rtol=0)
    assert (logits - plain_model(tiny(kind))(IDS).logits).abs().max() > 0.1


def test_untrained_tensors_are_copied_through_and_a_stored_tied_head_follows_training(tmp_path):
    source = save_tiny_model("llama", tmp_path / "source", dtype=torch.bfloat16)
    tensors = load_file(source / "model.safetensors")
    tensors |= {"lm_head.weight": tensors["model.embed_tokens.weight"].clone(), "mtp.extra": torch.arange(5)}
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    _, checkpoint = trained_checkpoint(source, tmp_path)
    publish(checkpoint, tmp_path / "model", Publish(dtype="source"))
    published = load_file(tmp_path / "model" / "model.safetensors")
    assert layout(tmp_path / "model") == layout(source)
    assert torch.equal(published["mtp.extra"], tensors["mtp.extra"])
    assert torch.equal(published["lm_head.weight"], published["model.embed_tokens.weight"])
    assert not torch.equal(published["lm_head.weight"], tensors["lm_head.weight"])

    publish(checkpoint, tmp_path / "wide", Publish(dtype="float32"))
    assert {dtype for dtype, _ in layout(tmp_path / "wide").values()} == {"F32", "I64"}
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "wide").dtype == torch.float32

    save_tiny_model("llama", source, seed=1)
    with pytest.raises(BadInput, match=r"has changed since training, and mtp\.extra"):
        publish(checkpoint, tmp_path / "later")


def test_the_card_shows_recipe_and_evaluation_and_nothing_private(tiny, tmp_path):
    private = ["data.train=/secret/customers.jsonl", "rewards=[{name: '/secret/r.py:judge', args: {key: secret}}]"]
    publish(trained_checkpoint(tiny(), tmp_path, *private)[1], tmp_path / "model")
    card = (tmp_path / "model" / "README.md").read_text()
    assert all(text in card for text in ("| 1 | 0.75 |", "lr: 3e-05", "name: judge"))
    for content in contents(tmp_path / "model").values():
        assert not any(text.encode() in content for text in ("secret", "customers", str(tmp_path.parent)))


def _edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    change(index["weight_map"])
    (folder / INDEX).write_text(json.dumps(index))


def _edit_norm(folder, change):
    shard = stored_tensors(folder)["model.norm.weight"].file
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    change(tensors)
    save_file(tensors, shard)


def _first_shard(folder):
    return next(folder.glob("model-00001-*"))


def only_a_config(folder):
    for file in folder.glob("model*"):
        file.unlink()


def no_config(folder):
    (folder / "config.json").unlink()


def missing_shard(folder):
    _first_shard(folder).unlink()


def cut_shard(folder):
    _first_shard(folder).write_bytes(_first_shard(folder).read_bytes()[:-10])


def tensor_missing_from_its_shard(folder):
    _edit_norm(folder, lambda tensors: tensors.pop("model.norm.weight"))


def tensor_missing_everywhere(folder):
    tensor_missing_from_its_shard(folder)
    _edit_index(folder, lambda names: names.pop("model.norm.weight"))


def wrong_shape(folder):
    _edit_norm(folder, lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}))


def nan(folder):
    _edit_norm(folder, lambda tensors: tensors["model.norm.weight"][5].fill_(torch.nan))


def index_points_outside(folder):
    shutil.copy(stored_tensors(folder)["model.norm.weight"].file, folder.parent / "outside.safetensors")
    _edit_index(folder, lambda names: names.update({"model.norm.weight": "../outside.safetensors"}))


def shard_links_outside(folder):
    shard = _first_shard(folder)
    shard.symlink_to(shard.rename(folder.parent / "outside.safetensors"))


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (only_a_config, "has no weights"),
        (no_config, "has no config.json"),
        (missing_shard, "missing the shard model-00001"),
        (cut_shard, "model-00001.* is cut short"),
        (tensor_missing_from_its_shard, "missing tensors that its index names: model.norm.weight"),
        (tensor_missing_everywhere, "missing tensors that LlamaForCausalLM needs: model.norm.weight"),
        (wrong_shape, r"model.norm.weight has the shape \[3\] instead of \[64\]"),
        (nan, "model.norm.weight holds a NaN"),
        (index_points_outside, "points outside its folder"),
        (shard_links_outside, "link to a file outside"),
    ],
)
def test_a_broken_model_is_refused_by_name_and_no_destination_is_touched(checkpoint, tmp_path, hub, harm, reason):
    publish(checkpoint, tmp_path / "destination")
    broken, before = shutil.copytree(tmp_path / "destination", tmp_path / "broken"), contents(tmp_path / "destination")
    harm(broken)
    for to in (tmp_path / "destination", tmp_path / "new", "hf://team/model"):
        with pytest.raises(Damaged, match=reason):
            publish(broken, to, Publish(replace=True))
    assert contents(tmp_path / "destination") == before
    assert not hub.files
    assert {path.name for path in tmp_path.iterdir()} <= {"destination", "broken", "outside.safetensors"}


def test_a_missing_expert_is_refused(tiny, tmp_path):
    shutil.copytree(tiny("moe"), tmp_path / "moe")
    tensors = load_file(tiny("moe") / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "moe" / "model.safetensors")
    with pytest.raises(Damaged, match=r"experts\.2\.up_proj"):
        require_loadable(tmp_path / "moe")


def test_a_weight_that_overflows_the_wanted_dtype_is_refused(tmp_path):
    source = save_tiny_model("llama", tmp_path / "source")
    _edit_norm(source, lambda tensors: tensors["model.norm.weight"].fill_(1e6))
    with pytest.raises(Damaged, match="NaN or an infinity"):
        publish(source, tmp_path / "half", Publish(dtype="float16"))
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_and_only_if_it_is_ours(checkpoint, tiny, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(files, "_exchanged", lambda *_: False)
    to = tmp_path / "model"
    publish(checkpoint, to)
    publish(checkpoint, to, Publish())
    assert [file.name for file in to.glob("model*")] == ["model.safetensors"]
    assert list(tmp_path.iterdir()) == [to]
    for name in ("notes.txt", "README.md"):
        (to / name).write_text("my own words")
        with pytest.raises(BadInput, match=name):
            publish(checkpoint, to)
        assert (to / name).read_text() == "my own words"
    with pytest.raises(BadInput, match="not as grpoflow published them"):
        publish(checkpoint, tiny())
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "best").symlink_to(to)
    with pytest.raises(BadInput, match="best"):
        publish(checkpoint, tmp_path / "links")


def test_the_hub_gets_one_private_commit_however_often_it_is_repeated(checkpoint, tmp_path, hub):
    first = publish(checkpoint, "hf://team/model")
    publish(checkpoint, tmp_path / "model")
    assert hub.files["team/model"] == contents(tmp_path / "model")
    assert publish(checkpoint, "hf://team/model").commit == first.commit == hub.head()
    assert (hub.commits, hub.private) == (["team/model"], {"team/model": True})

    theirs = {"notes.txt", "models/v1/adapter.safetensors", "original/tokenizer.model"}
    hub.files["team/model"] |= dict.fromkeys(theirs, b"theirs")
    publish(checkpoint, "hf://team/model", Publish())
    assert {name for name in hub.files["team/model"] if "safetensors" in name} | theirs == {
        "model.safetensors",
        *theirs,
    }
    assert theirs < hub.files["team/model"].keys()
    publish(checkpoint, "hf://tester/open", Publish(private=False))
    assert hub.private["tester/open"] is False
    with pytest.raises(BadInput, match="is public"):
        publish(checkpoint, "hf://tester/open")


@pytest.mark.parametrize(
    "fault",
    [("whoami", 503), ("/commit/", "stall"), ("/commit/", 500), ("/commit/", "cut"), ("/commit/", "cut after")],
)
def test_a_fault_of_the_hub_passes_and_the_retry_makes_no_second_commit(checkpoint, hub, fault, monkeypatch):
    monkeypatch.setattr(hub_client, "SILENCE_SECONDS", 3)
    hub.faults.append(fault)
    with pytest.raises(Unavailable):
        publish(checkpoint, "hf://team/model")
    assert publish(checkpoint, "hf://team/model").commit == hub.head()
    assert hub.commits == ["team/model"]


@pytest.mark.parametrize(
    ("to", "token", "access", "message"),
    [
        ("hf://team/model", "", {}, "needs a Hub token"),
        ("hf://team/model", TOKEN + "x", {}, "401"),
        ("hf://team/model", TOKEN, {"role": "read"}, "can only read"),
        ("hf://team/model", TOKEN, {"role": "fineGrained", "fineGrained": {"scoped": []}}, "no write access"),
        ("hf://watched/model", TOKEN, {}, "cannot write under watched"),
        ("hf://model", TOKEN, {}, "hf://OWNER/NAME"),
        ("s3://bucket/model", TOKEN, {}, "no destination"),
    ],
)
def test_credentials_are_checked_and_never_shown(hub, monkeypatch, to, token, access, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.access = access
    with pytest.raises(BadInput, match=message) as refusal:
        destination(to, Claim(owner=""), private=True).require_ready()
    assert TOKEN not in str(refusal.value)


@pytest.mark.parametrize("to", ["hf://team/model", "elsewhere/model"])
def test_a_lack_of_space_is_found_before_the_run_and_before_the_export(checkpoint, tiny, project, hub, monkeypatch, to):
    small = project.path / ("staging" if "://" in to else "elsewhere")
    small.mkdir()
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(tempfile, "tempdir", str(small) if "://" in to else None)
    usage, size = shutil.disk_usage, sum(tensor.nbytes for tensor in plain_model(tiny()).parameters())
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: usage(path)._replace(**{"free": free} if path == small else {})
    )
    probe_inline(monkeypatch)
    free, recipe = size - 1, load_recipe("recipe.yaml", [f"publish.to={to}"])
    with pytest.raises(BadInput, match=f"not enough disk space.*{small}"):
        preflight.preflight(recipe, project.path)
    with pytest.raises(StorageFailed, match=f"not enough disk space.*{small}"):
        publish(checkpoint, to)
    assert (hub.commits, list(small.iterdir())) == ([], [])
    free = size + 100_000
    preflight.preflight(recipe, project.path)
    publish(checkpoint, to)


@pytest.mark.parametrize("to", ["hf://team/model", "elsewhere/model"])
def test_a_copy_on_the_runs_disk_is_added_to_the_runs_own_space(tiny, project, hub, monkeypatch, to):
    monkeypatch.chdir(project.path)
    monkeypatch.setattr(tempfile, "tempdir", str(project.path))
    probe_inline(monkeypatch)
    alone = load_recipe("recipe.yaml", ["steps=1"])
    shared = load_recipe("recipe.yaml", ["steps=1", f"publish.to={to}"])
    plans = [preflight.survey(preflight.preflight(recipe, project.path)[0]).plan for recipe in (alone, shared)]
    without, space = (require_space(plan, fetch_model(str(tiny())), RunFolder(Path(alone.output))) for plan in plans)
    size = sum(tensor.nbytes for tensor in plain_model(tiny()).parameters())
    assert space.peak - without.peak == size
    usage, free = shutil.disk_usage, space.checkpoint + 2 * size - 1
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage(path)._replace(free=free))
    with pytest.raises(BadInput, match=r"not enough disk space to publish.*publish\.to"):
        preflight.preflight(shared, project.path)
    free += 1
    preflight.preflight(shared, project.path)
