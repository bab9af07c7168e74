"""Today's code on the run folders that releases have left with users. `make_archive.py` describes the folders.

Only commands and documented files are used here, so that no renaming in the code needs a change to this test.
"""

import hashlib
import html
import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from tests.released.make_archive import MADE_IN

pytestmark = pytest.mark.slow

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
# The state, and how many steps are applied.
RUNS = {"completed": ("completed", 2), "stopped": ("failed", 3), "lora": ("completed", 2), "episodes": ("cancelled", 3)}
# For another CPU's rounding. One step moves a weight by up to 0.01.
TOLERANCE = 1e-4
MERGE_TOLERANCE = 1e-6  # Merging an adapter multiplies matrices.


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def released(request, tmp_path):
    """The archive, as if it had been made in the folder that it is unpacked to."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (file for pattern in ("*.json", "*.jsonl", "*.yaml") for file in tmp_path.rglob(pattern)):
        file.write_bytes(file.read_bytes().replace(bytes(MADE_IN), bytes(tmp_path)))
    for seal in tmp_path.rglob("manifest.sha256"):
        digest = hashlib.sha256(seal.with_name("manifest.json").read_bytes()).hexdigest()
        seal.write_text(digest + seal.read_text()[len(digest) :])
    return tmp_path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def progress():
    record = json.loads(Path("run/run.json").read_text())
    return record["state"], record["step"]


def words(text):
    return set(re.findall("[A-Z]+|[g-wyz]+", text))  # Not the letters of an escape such as \x1b.


def words_in(entry):
    return words(" ".join(f"{row['prompt']} {row['completion']}" for row in pq.read_table(entry).to_pylist()))


def assert_same_weights(file, expected_file, tolerance=0):
    found, expected = load_file(file), load_file(expected_file)
    assert {name: tensor.dtype for name, tensor in found.items()} == {name: t.dtype for name, t in expected.items()}
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_is_shown_verified_and_published(released, grpoflow, monkeypatch, name):
    monkeypatch.chdir(released / name)
    state, step = RUNS[name]
    status = grpoflow("status", "run")
    assert state in status
    assert f"{read_lines('run/metrics.jsonl')[step]['reward/mean']:.3f} at step {step}" in status
    assert words_in(max(Path("run/rollouts").iterdir())) <= words(grpoflow("samples", "run"))
    assert words_in(max(Path("run/evaluations").iterdir())) <= words(grpoflow("samples", "run", "--eval"))
    assert "left out" not in grpoflow("view", "run")
    shown = "".join(file.read_text() for file in Path("run/viewer/data").iterdir())
    assert all(
        json.dumps(text) in shown for text in pq.read_table("run/rollouts/step-000001.parquet")["prompt"].to_pylist()
    )
    assert grpoflow("verify", "run").count("is whole") == 1 + (state == "completed")
    assert "match their hashes" in grpoflow("verify", "published")

    # To the folder that the release has published to, which must still count as grpoflow's own.
    Path("published/model.safetensors").rename("expected.safetensors")
    grpoflow("publish", "run", "--to", "published")
    assert_same_weights("published/model.safetensors", "expected.safetensors", MERGE_TOLERANCE * (name == "lora"))
    if name == "lora":
        grpoflow("publish", "run", "--adapter", "--to", "adapter")
        assert_same_weights("adapter/adapter_model.safetensors", "published-adapter/adapter_model.safetensors")


@pytest.mark.parametrize("recipe", ["recipe.yaml", "run/recipe.yaml"])
def test_a_released_run_that_has_finished_is_left_as_it_is(released, grpoflow, monkeypatch, recipe):
    monkeypatch.chdir(released / "completed")
    before = read_lines("run/events.jsonl"), read_lines("run/metrics.jsonl"), Path("calls.txt").read_text()
    grpoflow("run", recipe)
    assert (read_lines("run/events.jsonl"), read_lines("run/metrics.jsonl"), Path("calls.txt").read_text()) == before
    assert progress() == RUNS["completed"]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on_to_the_same_end_and_pays_for_nothing_twice(released, grpoflow, monkeypatch, name):
    monkeypatch.chdir(released / name)
    is_extended, earlier_events = RUNS[name][0] == "completed", read_lines("run/events.jsonl")
    entries = {file: file.read_bytes() for file in Path("run").glob("*/step-*.parquet")}
    stamps = {file: json.loads(pq.read_schema(file).metadata[b"grpoflow"]) for file in entries}
    Path("run/report.html").unlink()

    grpoflow("run", "recipe.yaml", *["steps=4"] * is_extended)

    events = read_lines("run/events.jsonl")[len(earlier_events) :]
    expected_events = [("resumed", None), *[("changed", "steps")] * is_extended]
    events = [event for event in events if event["event"] not in ("reused", "replayed")]
    assert [(event["event"], event.get("key")) for event in events] == expected_events, events
    assert progress() == ("completed", 4)

    metrics = read_lines("run/metrics.jsonl")
    for file, stamp in stamps.items():
        if stamp["scored"]:
            assert file.read_bytes() == entries[file], file
        else:  # Generating it again would give the same tokens, and take another time.
            assert metrics[int(file.stem.removeprefix("step-"))]["time/generate"] == stamp["seconds"]["generate"]
    assert Path("calls.txt").read_text() == Path("undisturbed/calls.txt").read_text()

    assert_same_weights("run/model/model.safetensors", "undisturbed/model.safetensors", TOLERANCE)
    for line, expected in zip(metrics, read_lines("undisturbed/metrics.jsonl"), strict=True):
        keys = [key for key in expected if re.match("step|reward/|eval/|length/|loss|grad_norm|kl|lr", key)]
        assert [line.get(key) for key in keys] == pytest.approx([expected[key] for key in keys], abs=TOLERANCE), keys
    best = max(pq.read_table("run/rollouts/step-000004.parquet").to_pylist(), key=lambda row: row["reward"])
    assert best["prompt"] in html.unescape(Path("run/report.html").read_text())


def test_a_copy_of_a_released_run_resumes_with_the_defaults_that_it_started_with(released, grpoflow, monkeypatch):
    monkeypatch.chdir(released / "stopped")
    before = Path("run/run.json").read_bytes()
    shutil.copytree("run", "copy")
    grpoflow("resume", "copy")
    assert Path("run/run.json").read_bytes() == before
    assert_same_weights("copy/model/model.safetensors", "undisturbed/model.safetensors", TOLERANCE)
    recipe = json.loads(Path("copy/run.json").read_text())["recipe"]
    assert (recipe["data"]["exclude_eval"], recipe["algorithm"]["importance_cap"]) == (False, None)
    assert (recipe["model"]["rounding"], recipe["publish"]["dtype"]) == ("nearest", "auto")


def test_another_night_is_compared_with_the_released_nights(released, grpoflow, monkeypatch):
    monkeypatch.chdir(released / "nightly")
    earlier = set(Path("nights").glob("*/steady/result.json"))
    grpoflow("nightly", "suite.yaml")
    (latest,) = set(Path("nights").glob("*/steady/result.json")) - earlier
    result, last_good = json.loads(latest.read_text()), json.loads(max(earlier).read_text())
    # With fewer than three nights to compare the gate with, or none for the weights, the findings would say so.
    assert (result["verdict"], result["findings"]) == ("passed", [])
    assert result["values"] == pytest.approx(last_good["values"])
    assert result["facts"]["content"] == last_good["facts"]["content"]
