"""Checkpoints and publication as a run does them."""

import errno
import threading
import time

import pytest

from checkpoints import saving
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.receipt import read_receipt
from flows.cli import main
from flows.publication import publish
from grpo.errors import BadInput, Damaged, RetriesSpent, StorageFailed
from tests.support.hub import TOKEN
from tests.support.inline_cluster import Killed
from tests.support.project import wait_for

pytestmark = pytest.mark.slow

# The evaluation reward is 1 at step 2, and else 0.
BEST_EARLY = """
def letters(completions, n, trainer_state, **rest):
    return [float(trainer_state.global_step == 1) if n[0] >= 100 else len(str(c)) for c in completions]
"""


def test_training_goes_on_while_a_save_is_written_and_does_not_change_it(project, inline, monkeypatch):
    write, go_on = saving.write_dcp_share, threading.Event()
    monkeypatch.setattr(saving, "write_dcp_share", lambda *arguments: go_on.wait(60) and write(*arguments))
    inline.saves_are_prompt = False
    inline.before("train", lambda _: go_on.set() if not project.folder.checkpoints.steps() else None, call=4)
    project.flow()
    assert go_on.is_set()
    project.flow("steps=2", output="short")
    publish(str(project.folder.path), str(project.path / "second" / "model"), checkpoint=2)
    assert project.weights("second") == project.weights("short")


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_an_offloaded_optimizer_is_saved_from_where_it_is_and_the_next_update_waits(
    project, inline, monkeypatch, tiny, kind
):
    settings = f"model.name={tiny(kind)}", "trainer.optimizer_offload=true"
    write, addresses = saving.write_dcp_share, set()

    def write_late(tensors, *arguments):
        wait_for(lambda: any(line["step"] == 2 for line in project.folder.metrics.read()), 60)
        time.sleep(0.5)  # Long enough for an update that did not wait.
        addresses.update(tensor.data_ptr() for name, tensor in tensors.items() if name == "model.norm.weight")
        return write(tensors, *arguments)

    monkeypatch.setattr(saving, "write_dcp_share", write_late)
    inline.saves_are_prompt = False
    project.flow(*settings)
    assert len(addresses) == 1
    waiting = next(line for line in project.folder.metrics.read() if line["step"] == 3)
    assert 0 < waiting["time/checkpoint"] < waiting["time/step"] - waiting["time/train"]
    project.flow(*settings, "steps=2", output="short")
    publish(str(project.folder.path), str(project.path / "second" / "model"), checkpoint=2)
    assert project.weights("second") == project.weights("short")


def test_a_failure_in_the_background_stops_the_run_and_harms_no_checkpoint(project, inline, monkeypatch):
    def spend_quota(_):
        def write(*_):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

        monkeypatch.setattr(saving, "write_dcp_share", write)

    inline.before("begin_save", spend_quota, call=2)
    with pytest.raises(StorageFailed, match="The disk quota is spent"):
        project.flow("steps=6", "checkpoint.keep=1")
    assert [path.name for path in project.folder.checkpoints.folder.iterdir()] == ["step-000002"]
    assert main(["verify", str(project.folder.path)]) == 0


def test_retention_holds_across_a_restart_and_the_best_can_be_published(project, inline):
    project.write_reward(BEST_EARLY)
    settings = ("steps=9", "checkpoint={every: 1, keep: 2, keep_every: 5}", "publish.checkpoint=best")
    inline.kill_flow("train", call=7)
    with pytest.raises(Killed):
        project.flow(*settings)
    project.flow(*settings)
    assert project.folder.checkpoints.steps() == [2, 5, 8, 9]
    assert read_receipt(project.folder.model).step == 2

    run, to = str(project.folder.path), str(project.path / "out")
    assert [publish(run, to, choice).step for choice in (None, "last", "best", "step-000005", 8)] == [2, 9, 2, 5, 8]
    with pytest.raises(BadInput, match="It keeps these steps: 2, 5, 8, 9"):
        publish(run, to, 3)
    (project.folder.checkpoints.path(9) / "base" / "config.json").unlink()
    assert "passed over for step 8" in publish(run, to, "last").remarks[0]
    with pytest.raises(Damaged, match=r"base/config\.json is missing"):
        publish(run, to, 9)


def test_consolidated_checkpoints_without_publication(project, inline):
    project.flow("checkpoint.consolidated=true", "publish.enabled=false")
    assert not project.folder.model.exists()
    assert all(require_loadable(project.folder.checkpoints.path(step) / "model") for step in (2, 4))
    publish(str(project.folder.path), str(project.folder.model))
    assert project.weights() == project.weights("run/checkpoints/step-000004")


def test_checkpoints_can_be_dropped_once_the_run_has_published(project, inline):
    drop = "checkpoint.drop_after_publish=true"
    project.flow(drop)
    assert not list(project.folder.checkpoints.folder.iterdir())
    project.flow(drop)
    publish(str(project.folder.path), str(project.path / "copy" / "model"))
    assert (inline.reservations, project.weights("copy")) == (1, project.weights())
    with pytest.raises(BadInput, match="cannot be extended"):
        project.flow(drop, "steps=5")


def test_a_bad_token_is_refused_before_anything_is_reserved(project, inline, hub):
    hub.access = {"role": "read"}
    with pytest.raises(BadInput, match="can only read"):
        project.flow("publish.to=hf://team/model")
    assert inline.reservations == 0


def test_a_failed_publication_is_retried_without_a_cluster_and_its_commit_recorded(project, inline, hub):
    settings = ("publish.to=hf://team/model", "recovery.retries=1", "checkpoint.drop_after_publish=true")
    hub.faults += [("/commit/", 502), ("/commit/", "cut")]
    with pytest.raises(RetriesSpent, match="`publish` failed: The Hub cannot be reached"):
        project.flow(*settings)
    assert project.folder.checkpoints.steps() == [2, 4]
    project.flow(*settings)
    record = project.folder.require_record()
    assert (inline.reservations, record.state, record.publications[-1].commit) == (1, "completed", hub.head())
    assert hub.files["team/model"]["model.safetensors"] == project.weights()
    assert not any(TOKEN.encode() in file.read_bytes() for file in project.path.rglob("*") if file.is_file())


def test_a_last_checkpoint_that_is_damaged_before_publication_is_made_again(project, inline, hub):
    settings = ("publish.to=hf://team/model", "recovery.retries=0")
    hub.faults += [("/commit/", 502)]
    with pytest.raises(RetriesSpent):
        project.flow(*settings)
    expected = project.weights()
    (project.folder.checkpoints.path(4) / "weights" / ".metadata").unlink()
    project.flow(*settings)
    assert hub.files["team/model"]["model.safetensors"] == expected
