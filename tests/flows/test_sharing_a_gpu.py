"""A colocated trainer and generator never need the GPU's memory at the same time, whichever of them is replaced."""

import itertools

import pytest

from tasks.recovery import Recovery
from tests.flows.test_many_workers import kill

pytestmark = pytest.mark.slow

# The trainer needs the whole GPU in these calls. In the others it holds at most a refit's bucket.
TRAINER_AT_WORK = ("start_trainer", "accumulate", "train", "begin_save")


def test_the_generator_sleeps_whenever_the_trainer_needs_the_gpu(project, forked, monkeypatch):
    generate, lost = Recovery.engines_with, set()

    def after_losing_the_trainer(workers, version, *arguments):
        if version in (0, 1) and version not in lost:
            lost.add(version)
            workers._manager.drop(workers._manager.trainers)
        return generate(workers, version, *arguments)

    monkeypatch.setattr(Recovery, "engines_with", after_losing_the_trainer)
    forked.before("receive_weights", lambda: kill(project, "generator", 0), call=3)
    project.flow("trainer.workers=2", "generator.workers=1", "steps=3", "optimizer.lr=3e-3", "publish.enabled=false")
    assert [line["logprob_error"] < 1.001 for line in project.learning()[1:]] == [True] * 3

    is_awake = False
    for before, call in itertools.pairwise(call for call in forked.calls if call != "join_save"):
        assert not (is_awake and call in (*TRAINER_AT_WORK, "prepare_sending")), call
        is_awake = call in ("start_generator", "finish_refit") or (is_awake and call != "sleep")
        assert is_awake or call != "generate"
        assert before == {"finish_refit": "receive_weights", "start_generator": "release_memory"}.get(call, before)
    assert [forked.calls.count(call) for call in ("start_trainer", "start_generator")] == [3, 2]
