from gpu.workers.time_limits import TimeLimits
from grpo.config.recipe import Timeouts


def test_a_limit_follows_what_the_call_has_taken_unless_it_is_set_or_cannot_be_foreseen():
    limits = TimeLimits(Timeouts(score=5))
    seen = [limits.seconds("train", "call")]
    for seconds in (1, 100, 2):
        limits.finished("call", seconds)
        seen.append(limits.seconds("train", "call"))
    assert seen == [7200, 600, 2000, 2000]
    assert (limits.seconds("score", "call"), limits.seconds("checkpoint", "call")) == (5, 7200)


def test_one_overrun_earns_a_generous_limit_and_the_next_in_a_row_is_final():
    limits = TimeLimits(Timeouts())
    limits.finished("call", 1)
    assert (limits.overran_again("call"), limits.seconds("train", "call")) == (False, 7200)
    limits.finished("call", 1)
    assert [limits.overran_again("call") for _ in range(2)] == [False, True]


def test_a_part_of_the_work_can_raise_a_limit_and_cannot_set_the_first():
    limits, seen = TimeLimits(Timeouts()), []
    for seconds, is_whole in (1, False), (40, True), (50, False):
        limits.finished("call", seconds, is_whole=is_whole)
        seen.append(limits.seconds("generate", "call"))
    assert seen == [7200, 800, 1000]
