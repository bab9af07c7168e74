import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

from checkpoints.publishing.delivery import publish_path
from grpo.config.recipe import Publish
from grpo.errors import Damaged
from tests.checkpoints import nemo_ranks
from tests.support.models import byte_tokenizer, save_tiny_model
from tests.support.parts import plain_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nemo")
    save_tiny_model("llama", folder / "base", dtype=torch.bfloat16)
    trained = save_tiny_model("llama", folder / "trained", seed=1, dtype=torch.bfloat16) / "model.safetensors"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-P", nemo_ranks.__file__, str(n), trained, folder], env=env) for n in (0, 1)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]
    assert len(list((folder / "shards").glob("shard-*"))) == len(list((folder / "dcp").glob("*.distcp"))) == 2
    return folder


def checkpoint(saved, parent, layout):
    step = parent / "step_7"
    weights = step / "policy" / "weights"
    byte_tokenizer().save_pretrained(step / "policy" / "tokenizer")
    (step / "config.yaml").write_text(f"policy:\n  model_name: {saved / 'base'}\n")
    if layout in ("dcp", "flat-dcp"):
        shutil.copytree(saved / layout, weights if layout == "dcp" else weights / "model")
        return step
    shutil.copytree(saved / "shards", weights / "model")
    for folder in (".hf_metadata", *(["consolidated"] if layout == "consolidated" else [])):
        (weights / "model" / folder).mkdir()
        shutil.copy(saved / "base" / "config.json", weights / "model" / folder)
    if layout == "consolidated":
        names = [*load_file(saved / "trained" / "model.safetensors"), "lm_head.weight"]
        mapping = {name: 1 + at % 2 for at, name in enumerate(names)}
        consolidate_safetensors_files(str(weights / "model"), str(weights / "model" / "consolidated"), mapping)
    return step


def published(path, saved, to):
    remarks = publish_path(path, str(to), None, Publish()).remarks
    expected = load_file(saved / "trained" / "model.safetensors")
    torch.testing.assert_close(load_file(to / "model.safetensors"), expected, atol=0, rtol=0)
    assert torch.equal(plain_model(to).lm_head.weight, expected["model.embed_tokens.weight"].float())
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (to / name).read_bytes() == (saved / "base" / name).read_bytes()
    assert str(saved) not in (to / "README.md").read_text()
    return " ".join(remarks)


@pytest.mark.parametrize(
    ("layout", "read", "inside"),
    [
        ("consolidated", "consolidated tree", "."),
        ("shards", "safetensors shards", "policy"),
        ("dcp", "DCP files", "policy/weights"),
        ("flat-dcp", "DCP files", "."),
    ],
)
def test_each_layout_publishes(saved, tmp_path, layout, read, inside):
    assert published(checkpoint(saved, tmp_path, layout) / inside, saved, tmp_path / "out").startswith(
        f"Read the {read}"
    )


def test_a_missing_tokenizer_comes_from_the_base_model_or_is_warned_of(saved, tmp_path):
    step = checkpoint(saved, tmp_path, "shards")
    shutil.rmtree(step / "policy" / "tokenizer")
    assert "Warning" not in published(step, saved, tmp_path / "out")
    (step / "config.yaml").unlink()
    assert "no tokenizer_config.json" in publish_path(step, str(tmp_path / "bare"), None, Publish()).remarks[1]


def test_an_interrupted_consolidation_falls_back_to_its_shards(saved, tmp_path):
    step = checkpoint(saved, tmp_path, "consolidated")
    for file in (step / "policy/weights/model/consolidated").glob("model*"):
        file.unlink()
    remarks = published(step, saved, tmp_path / "out")
    assert "Passed over the consolidated tree" in remarks
    assert "Read the safetensors shards" in remarks


@pytest.mark.parametrize(
    ("layout", "lost", "reason"),
    [
        ("shards", "shard-00001*", "a rank's shard is missing"),
        ("shards", "shard-00002*", "has the shape"),
        ("dcp", "__1_0*", "__1_0.distcp"),
    ],
)
def test_a_lost_rank_is_refused(saved, tmp_path, layout, lost, reason):
    step = checkpoint(saved, tmp_path, layout)
    next(step.rglob(lost)).unlink()
    with pytest.raises(Damaged, match=reason):
        publish_path(step, str(tmp_path / "out"), None, Publish())
    assert not (tmp_path / "out").exists()


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_in_the_metadata_runs_code(saved, tmp_path):
    step = checkpoint(saved, tmp_path, "dcp")
    (step / "policy/weights/.metadata").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(Damaged, match=r"it would run posix\.mkdir"):
        publish_path(step, str(tmp_path / "out"), None, Publish())
    assert not (tmp_path / "ran").exists()


def test_no_pickle_in_place_of_a_tensor_runs_code(saved, tmp_path):
    step = checkpoint(saved, tmp_path, "dcp")
    weights = step / "policy" / "weights"
    torch.save(MakesFolder(tmp_path / "ran"), weights / "trap")
    metadata = pickle.loads((weights / ".metadata").read_bytes())
    for piece in metadata.storage_data.values():
        piece.relative_path, piece.offset, piece.length = "trap", 0, (weights / "trap").stat().st_size
    (weights / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(Damaged, match="cannot be read"):
        publish_path(step, str(tmp_path / "out"), None, Publish())
    assert not (tmp_path / "ran").exists()
