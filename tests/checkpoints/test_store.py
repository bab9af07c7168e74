import json
import random
import resource

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoints.lines import JsonLines
from checkpoints.retention import steps_to_keep
from checkpoints.saving import Snapshot, write_share
from checkpoints.store import _seal, verify_checkpoint
from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.evaluations import Evaluation
from grpo.config.recipe import Checkpoint
from grpo.errors import BadInput, Damaged, StorageFailed
from tests.support.needs import DEVICES
from tests.support.parts import plan_for, trained_checkpoint


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "dtype"), [("llama", "bfloat16"), ("moe", "float32")])
def test_a_restored_trainer_has_the_same_state(tiny, tmp_path, kind, dtype, device):
    original, checkpoint = trained_checkpoint(tiny(kind), tmp_path, f"model.dtype={dtype}")
    restored = FsdpTrainer(tiny(kind), plan_for(tiny(kind), f"model.dtype={dtype}", device=device))
    restored.restore(checkpoint)
    for state in (lambda t: t.snapshot().weights, lambda t: t.snapshot().optimizer, lambda t: dict(t.weights())):
        torch.testing.assert_close(state(restored), state(original), atol=0, rtol=0, check_device=False)


def test_one_flipped_byte_or_missing_file_is_found_and_named(tiny, tmp_path):
    _, checkpoint = trained_checkpoint(tiny(), tmp_path)
    rng, files = random.Random(0), [file for file in checkpoint.rglob("*") if file.is_file()]
    assert len(files) > 8
    for file in files:
        content = file.read_bytes()
        at = rng.randrange(len(content))
        file.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(Damaged, match=str(file.relative_to(checkpoint))):
            verify_checkpoint(checkpoint)
        file.unlink()
        with pytest.raises(Damaged, match=f"{file.relative_to(checkpoint)} is missing"):
            verify_checkpoint(checkpoint)
        file.write_bytes(content)
    assert verify_checkpoint(checkpoint).step == 1


def test_a_newer_format_is_refused_and_not_taken_for_damage(tiny, tmp_path):
    _, checkpoint = trained_checkpoint(tiny(), tmp_path)
    content = json.dumps({"format": 99}).encode()
    (checkpoint / "manifest.json").write_bytes(content)
    (checkpoint / "manifest.sha256").write_bytes(_seal(content))
    with pytest.raises(BadInput, match="Upgrade grpoflow"):
        verify_checkpoint(checkpoint)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20), st.integers(1, 3), st.sampled_from([None, 4]))
def test_pruning_after_each_save_keeps_the_last_the_best_and_the_milestones(rewards, keep, keep_every):
    evaluations, kept = dict(enumerate(rewards, 1)), set()
    for step in evaluations:
        kept = steps_to_keep(
            [*kept, step],
            Checkpoint(every=1, keep=keep, keep_every=keep_every),
            [Evaluation(step=at, reward=reward) for at, reward in evaluations.items()],
        )
    best = max(step for step, reward in evaluations.items() if reward == max(rewards))
    assert kept == {*list(evaluations)[-keep:], best, *(step for step in evaluations if keep_every and step % 4 == 0)}


def test_half_a_line_is_not_read_and_not_built_on(tmp_path):
    lines = JsonLines(tmp_path / "metrics.jsonl")
    lines.path.write_text('{"step": 1}\n{"ste')
    assert lines.read() == [{"step": 1}]
    lines.append({"step": 2})
    assert lines.read() == [{"step": 1}, {"step": 2}]


@pytest.mark.parametrize("room", [100, 3000, 50_000, 200_000])
def test_a_save_that_runs_out_of_room_says_so_wherever_in_a_file_that_happens(tmp_path, room):
    tensors, limits = {"a": torch.ones(10), "b": torch.ones(100_000)}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StorageFailed, match="File too large"):
            write_share(Snapshot(tensors, tensors), tmp_path / "scratch", 0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
