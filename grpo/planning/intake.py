"""Which groups a generation has, and which step trains on each of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate, count, islice

from grpo.algorithm.rollouts import GroupId
from grpo.config.recipe import Recipe

Wave = Sequence[GroupId]
"""Groups that an engine takes together."""


class Intake:
    """Each group is for the step in its id."""

    def __init__(self, waves: Sequence[Wave], usual_size: int) -> None:
        """`usual_size` is the number of groups without any that an earlier attempt has finished."""
        self.waves, self.usual_size = waves, usual_size
        self.free = Counter(group.step for wave in waves for group in wave)
        """By step: how many groups it still lacks."""
        self.is_whole = self.free.total() == usual_size
        """Whether the time until its first step is full says how long a step can take."""

    def place(self, group: GroupId) -> int:
        """Returns the step that gets this finished group."""
        step = self._step_for(group)
        self.free[step] -= 1
        return step

    def _step_for(self, group: GroupId) -> int:
        return group.step


class FirstFinished(Intake):
    """A group goes to the earliest step that has a place which no older group needs.

    There are only as many groups as places that they can reach within the limit on age. So none is ever dropped.
    """

    def __init__(
        self, size: int, free: Mapping[int, int], untrained: Iterable[GroupId], last_steps: Mapping[GroupId, int]
    ) -> None:
        """`size` is a step's, and `free` covers the steps that may train on a token that is sampled now.

        `last_steps` has the groups that have begun, each with the last step that may train on it.
        """
        groups = [*islice(untrained, sum(free.values()))]
        self.free, self._steps, self._due = Counter(free), sorted(free), Counter[int]()
        self.resumed: dict[GroupId, int] = {}
        """The groups that go on from where they were, with their last steps."""
        for group in sorted(last_steps.keys() & groups, key=lambda group: (last_steps[group], group)):
            last = max((step for step in free if step <= last_steps[group]), default=None)
            # It starts over only where the run has lost places since, as when `steps` was lowered.
            if last is not None and self._spare()[last] > 0:
                self.resumed[group] = last
                self._due[last] += 1
        self.waves = [[group] for group in sorted(groups, key=lambda group: group not in self.resumed)]
        self.usual_size = size
        self.is_whole = not self.resumed and set(free.values()) == {size}

    def _step_for(self, group: GroupId) -> int:
        if group in self.resumed:
            self._due[self.resumed[group]] -= 1
        needed_by_others = max((step for step, spare in self._spare().items() if not spare), default=0)
        return next(step for step in self._steps if step > needed_by_others and self.free[step])

    def _spare(self) -> dict[int, int]:
        """By step: the places up to it that no resumed group needs."""
        return dict(zip(self._steps, accumulate(self.free[n] - self._due[n] for n in self._steps), strict=True))


def untrained_groups(recipe: Recipe, step: int, out_of_turn: Collection[GroupId]) -> Iterable[GroupId]:
    """In order, those that no step up to `step` has. `out_of_turn` are those for which their id says otherwise."""
    yield from sorted(group for group in out_of_turn if group.step <= step and group.step not in recipe.skip_steps)
    for later in count(step + 1):
        yield from (group for group in groups_in_turn(recipe, later) if group not in out_of_turn)


def groups_in_turn(recipe: Recipe, step: int) -> list[GroupId]:
    """Those that the step would have without partial rollouts."""
    return [] if step in recipe.skip_steps else [GroupId(step, 0, slot) for slot in range(recipe.rollout.prompts)]
