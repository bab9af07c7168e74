"""Trainers that are apart begin on a step's gradient while its last groups are still being generated."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checkpoints.journal.entry import Location, StoredGroup
from gpu.cluster.calls import invocation
from gpu.workers.groups import Pending
from gpu.workers.instalments import Instalments
from grpo.algorithm.rollouts import Score
from grpo.algorithm.seeding import problem_order
from grpo.algorithm.summaries import summary_of
from grpo.errors import MicrobatchTooLarge
from grpo.planning.schedule import Schedule
from tests.flows.test_flowing_groups import gated
from tests.flows.test_resume import APART, interrupt, undisturbed
from tests.support.parts import made_up_groups, plan_for

SMALL_PARTS = "generator.max_batch=4", "rollout.prompts=6", "trainer.microbatch_tokens=100", "algorithm.kl=0.1"
GROUPS = [StoredGroup(summary_of(g), Location("", None, 0, 4)) for g in made_up_groups([(1, 0, 0, 1)] * 8)]


class Trainers:
    """Stands in for the manager, and notes the groups of each call."""

    def __init__(self, plan):
        self.calls, self.instalments = [], Instalments(self, plan, None, Path(), 1, pytest.fail)

    def submit(self, group, call, then=None):
        method, (_, _, share, earlier) = invocation(call, 0)
        self.calls[earlier:] = [[part.id.slot for parts in share for part, _ in parts]]
        return Pending(group, method, is_over=True, results=[{}])

    def wait(self, *_):
        pass

    succeeded = wait


def calls_for(plan, arrivals, batch=GROUPS):
    trainers = Trainers(plan)
    for count in range(len(arrivals) + 1):
        trainers.instalments.offer(arrivals[:count])
    return trainers.instalments.finish(batch).get("time/trained_early"), trainers.calls


@pytest.fixture(scope="module")
def plan(tiny):
    return plan_for(tiny(), APART, "rollout={prompts: 8, group: 4}", "trainer.microbatch_tokens=80")


@given(st.permutations(GROUPS))
def test_every_group_is_trained_on_once_and_on_a_cpu_in_the_same_instalments(plan, arrivals):
    _, expected = calls_for(plan, [])
    assert len(expected) > 3 and calls_for(plan, arrivals)[1] == expected
    early, calls = calls_for(replace(plan, device="cuda"), arrivals)
    assert sorted(slot for call in calls for slot in call) == [*range(8)] and all(calls) and 0.5 < early < 1


def test_a_group_that_was_scored_again_discards_the_head_start(plan):
    first = GROUPS[0]._replace(summary=GROUPS[0].summary.with_scores([Score(2), Score(0), Score(0), Score(0)]))
    assert calls_for(plan, GROUPS)[0] > 0.5
    assert calls_for(plan, GROUPS, [first, *GROUPS[1:]]) == calls_for(plan, [])


@pytest.mark.parametrize("rule", ["algorithm.updates=2", "algorithm.scale=batch", "algorithm.name=dapo"])
def test_a_rule_that_needs_the_whole_batch_waits_for_it(tiny, rule):
    plan = plan_for(tiny(), APART, "rollout={prompts: 8, group: 4}", "trainer.microbatch_tokens=80", rule)
    assert not Schedule(plan.recipe).accumulates_early and len(calls_for(plan, [])[1]) == 1


@pytest.mark.slow
def test_the_weights_are_those_of_a_colocated_run_to_the_last_bit_also_after_kills(project, inline):
    expected = undisturbed(project, *SMALL_PARTS)
    inline.kill_worker("accumulate", call=2)
    interrupt(project, inline, "accumulate", 7, *SMALL_PARTS, APART)
    project.flow(*SMALL_PARTS, APART)
    assert (project.weights(), project.learning(), len(project.events("fault"))) == (*expected, 1)
    shares = [line["time/trained_early"] for line in project.folder.metrics.read()[1:]]
    assert shares[0] == 0 and shares[-1] > 0.3


@pytest.mark.slow
def test_an_early_instalment_that_runs_out_of_memory_halves_the_microbatch_at_once(project, inline):
    def as_one_of_several_ranks(_):
        raise MicrobatchTooLarge("Too many.")

    inline.before("accumulate", as_one_of_several_ranks)
    project.flow(*SMALL_PARTS, APART, "steps=1", "data.eval=null", "publish.enabled=false")
    assert (project.learning()[0]["microbatch_tokens"], inline.count("start_trainer")) == (50, 2)


@pytest.mark.slow
def test_the_trainers_work_while_a_group_is_still_being_generated(project, forked):
    rows = ["trained" if at == problem_order(0, 0, 0, 2)[-1] else None for at in range(2)]
    settings = APART, "generator.workers=2", "steps=1", "trainer.microbatch_tokens=8", "algorithm.kl=0.1"
    forked.before("accumulate", (project.path / "trained").touch)
    project.flow(*gated(project, rows), *settings)
    assert project.learning()[0]["reward/environment"] == 1
