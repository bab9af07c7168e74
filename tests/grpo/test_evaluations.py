from hypothesis import given
from hypothesis import strategies as st

from checkpoints.retention import milestones_after, steps_to_keep
from grpo.algorithm.evaluations import Evaluation, best_of, comparable
from grpo.config.recipe import Checkpoint


def evaluation(step, scores, **rest):
    scored = [score for score in scores if score is not None]
    found = {"lowest": min(scored), "highest": max(scored), "unscored": 1 - len(scored) / len(scores)}
    return Evaluation(step=step, reward=sum(scored) / len(scored), **found, **rest)


@given(st.lists(st.integers(-5, 5), min_size=2, max_size=20), st.data())
def test_losing_a_score_never_makes_a_model_best(scores, data):
    lost = data.draw(st.sets(st.integers(0, len(scores) - 1), min_size=1, max_size=len(scores) - 1))
    failing = [None if at in lost else score for at, score in enumerate(scores)]
    assert best_of([evaluation(1, scores), evaluation(2, failing)]).step == 1


def test_nor_does_it_with_one_reward_of_several():
    honest = evaluation(1, [0, 1], unscored_by_reward={"right": 0, "penalty": 0})
    dodging = evaluation(2, [1, 1], unscored_by_reward={"right": 0, "penalty": 0.9})
    assert best_of([honest, dodging]).step == 1
    assert dodging.result == "1.000 (10% scored by penalty)"


def test_rows_that_never_have_a_score_do_not_change_the_order():
    assert best_of([evaluation(1, [None, 1, 1]), evaluation(2, [None, 0, 1])]).step == 1


def test_each_series_keeps_its_best_and_only_the_latest_is_compared():
    found = [evaluation(step, [score], series=step > 2) for step, score in enumerate([0, 9, 8, 2, 1, 0])]
    assert best_of(comparable(found)).step == 3
    assert steps_to_keep(range(1, 6), Checkpoint(keep=1), found) == {1, 3, 5}


def test_lowering_what_is_kept_spares_the_checkpoints_that_are_there():
    steps = [10, 20, 30, 40, 50]
    assert milestones_after(steps, Checkpoint(keep=4), Checkpoint(keep=2)) == {20, 30}
    assert milestones_after(steps, Checkpoint(keep_every=10), Checkpoint(keep_every=20)) == {10, 30, 50}
    assert milestones_after(steps, Checkpoint(keep_every=10), Checkpoint(keep_every=10, keep=3)) == set()
