"""Which step gets which group with partial rollouts, in any order of finishing and with kills in between."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from grpo.algorithm.rollouts import GroupId
from grpo.config.recipe_files import load_recipe
from grpo.planning.intake import FirstFinished, groups_in_turn, untrained_groups
from grpo.planning.schedule import Schedule

PARTIAL = load_recipe("quickstart", ["rollout={staleness: 1, partial: true}"])


def recipe_with(steps=12, skipped=(), **rollout):
    changes = {"steps": steps, "skip_steps": list(skipped), "rollout": PARTIAL.rollout.model_copy(update=rollout)}
    return PARTIAL.model_copy(update=changes)


@given(st.integers(1, 4), st.integers(1, 8), st.sets(st.integers(1, 12), max_size=3), st.randoms(use_true_random=True))
def test_no_token_passes_the_age_limit_and_no_prompt_is_lost_or_doubled(prompts, staleness, skipped, rng):
    recipe = recipe_with(skipped=skipped, prompts=prompts, staleness=staleness)
    batches = {step: [] for step in range(1, 13) if step not in skipped}
    began, saved, out_of_turn = {}, {}, set()
    for step in range(1, 13):
        while step in batches and len(batches[step]) < prompts:
            free = {later: prompts - len(own) for later, own in batches.items() if step <= later <= step + staleness}
            placed = {group for later in free for group in batches[later]}
            untrained = (group for group in untrained_groups(recipe, step - 1, out_of_turn) if group not in placed)
            intake = FirstFinished(
                prompts, free, untrained, {g: version + 1 + staleness for g, version in saved.items()}
            )
            assert intake.resumed.keys() == saved.keys() - placed, "no group's tokens are thrown away"
            began, waiting = {group: saved[group] for group in intake.resumed}, [group for (group,) in intake.waves]
            is_killed = False
            while waiting and not is_killed and (intake.free[step] or rng.random() < 0.5):
                began |= {group: began.get(group, step - 1) for group in waiting[: rng.randint(1, len(waiting))]}
                waiting.remove(group := rng.choice(sorted(began)))
                batches[trained_at := intake.place(group)].append(group)
                assert step <= trained_at <= began.pop(group) + 1 + staleness
                saved, is_killed = (dict(began) if rng.random() < 0.3 else saved), rng.random() < 0.1
            saved = {group: saved[group] for group in saved.keys() & began} if is_killed else began
        out_of_turn ^= {*groups_in_turn(recipe, step)} ^ {*batches.get(step, ())}
    assert {len(own) for own in batches.values()} == {prompts}
    assert sorted(chain(*batches.values())) == [group for step in batches for group in groups_in_turn(recipe, step)]
    assert not out_of_turn


def test_a_step_takes_what_finishes_first_and_keeps_a_place_for_a_group_at_the_limit():
    old, *new = [GroupId(1, 0, 0), GroupId(2, 0, 0), GroupId(2, 0, 1), GroupId(3, 0, 0)]
    intake = FirstFinished(2, {2: 2, 3: 2}, [old, *new], {old: 2})
    assert [intake.place(group) for group in (new[2], new[0], new[1], old)] == [2, 3, 3, 2]


def test_a_group_starts_over_only_when_its_places_are_gone():
    groups = [GroupId(1, 0, slot) for slot in range(3)]
    assert FirstFinished(2, {2: 1, 3: 2}, groups, dict.fromkeys(groups, 2)).resumed == {groups[0]: 2}


@given(st.integers(0, 8), st.integers(1, 9), st.sets(st.integers(1, 30), max_size=3))
def test_without_pauses_each_step_is_sampled_from_a_refit_within_the_limit(staleness, every, skipped):
    recipe = recipe_with(30, skipped, staleness=staleness, partial=False)
    sections = {"checkpoint": {"every": every}, "generator": {"colocated": False}}
    schedule = Schedule(
        recipe.model_copy(update={k: getattr(recipe, k).model_copy(update=v) for k, v in sections.items()})
    )
    for step in range(1, 31):
        version = schedule.sampling_version(step, ())
        assert min(staleness, 1, step - 1) <= step - 1 - version <= staleness
        assert version == 0 or schedule.refits_at(version)
