import pytest
import torch

from gpu.trainers.fsdp import FsdpTrainer
from grpo.errors import MicrobatchTooLarge
from grpo.planning.memory import Fit
from tests.support.inline_cluster import Killed

pytestmark = pytest.mark.slow


def test_a_microbatch_that_ran_out_of_memory_is_not_tried_again(project, inline, monkeypatch):
    accumulate, tried = FsdpTrainer.accumulate, []

    def within_room(trainer, *arguments):
        tried.append(trainer.microbatch_tokens)
        if trainer.microbatch_tokens > 4096:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return accumulate(trainer, *arguments)

    def as_one_of_several_ranks(_):
        raise MicrobatchTooLarge("Too many.")

    monkeypatch.setattr(FsdpTrainer, "accumulate", within_room)
    inline.before("train", as_one_of_several_ranks)

    def tried_until(call, *settings):
        tried.clear()
        inline.kill_flow("train", call=call)
        with pytest.raises(Killed):
            project.flow("steps=9", *settings)
        assert project.folder.require_record().fit == Fit(4096, False, False)
        return tried

    assert tried_until(3) == [8192, 4096]
    assert tried_until(3) == [4096, 4096]
    assert tried_until(2, "trainer.compile=false") == [16384, 8192, 4096]
    assert "a pass has at most 4,096 tokens" in project.events("warning")[-1]["message"]
