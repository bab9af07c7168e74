"""A colocated trainer and generator never need the GPU's memory at the same time, whichever of them is replaced."""

import itertools

import pytest

from gpu.workers.stages import Workers
from tests.flows.test_many_workers import kill

pytestmark = pytest.mark.slow

# The trainer needs the whole GPU in these calls. In the others it holds at most a refit's bucket.
TRAINER_AT_WORK = ("start_trainer", "train", "begin_save")


def test_the_generator_sleeps_whenever_the_trainer_needs_the_gpu(project, forked, monkeypatch):
    generate, lost = Workers.generate, set()

    def after_losing_the_trainer(workers, version, *arguments):
        if version in (0, 1) and version not in lost:
            lost.add(version)
            workers._crew.drop(workers._crew.trainer)
        return generate(workers, version, *arguments)

    monkeypatch.setattr(Workers, "generate", after_losing_the_trainer)
    forked.before("load_bucket", lambda: kill(project, "generator", 0), call=4)
    project.flow("trainer.workers=2", "generator.workers=1", "steps=3", "optimizer.lr=3e-3", "publish.enabled=false")
    assert [line["logprob_error"] < 1.001 for line in project.learning()[1:]] == [True] * 3

    is_awake = False
    for before, call in itertools.pairwise(forked.calls):
        assert not (is_awake and call in (*TRAINER_AT_WORK, "begin_sending")), call
        is_awake = call in ("start_generator", "wake") or (is_awake and call != "sleep")
        assert is_awake or call != "generate"
        assert before == {"wake": "finish_sending", "start_generator": "release_memory"}.get(call, before)
    assert [forked.calls.count(call) for call in ("start_trainer", "start_generator")] == [3, 2]
