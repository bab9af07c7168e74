"""What happens at which step, and which groups it has: pure functions of the recipe."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeVar

from grpo.algorithm.batch import needs_whole_batch, rounds_in, wants_another_round
from grpo.algorithm.rollouts import GroupId, Sampling
from grpo.algorithm.summaries import GroupSummary
from grpo.config.recipe import Recipe
from grpo.rewards.arguments import ScoringContext

Item = TypeVar("Item")


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe

    def trains_at(self, step: int) -> bool:
        return step > 0 and step not in self.recipe.skip_steps

    def checkpoints_at(self, step: int) -> bool:
        return step > 0 and (step % self.recipe.checkpoint.every == 0 or step == self.recipe.steps)

    def evaluates_at(self, step: int) -> bool:
        return self.recipe.data.has_eval and (step % self.recipe.evaluate.every == 0 or step == self.recipe.steps)

    @property
    def overlaps(self) -> bool:
        """Whether the engines work while a step is trained."""
        return bool(self.recipe.rollout.staleness) and not self.recipe.generator.colocated

    @property
    def accumulates_early(self) -> bool:
        """Whether the trainers begin on a step's finished groups while the engines still decode its others."""
        recipe = self.recipe
        comes_whole = recipe.teacher or recipe.algorithm.is_supervised or needs_whole_batch(recipe)
        return not (recipe.generator.colocated or recipe.rollout.staleness or comes_whole)

    def may_refit_at(self, step: int) -> bool:
        """A refit waits for whole completions unless they can be paused. So then it comes as seldom as it may."""
        rollout = self.recipe.rollout
        is_due = rollout.partial or step % max(rollout.staleness, 1) == 0
        return is_due or self.checkpoints_at(step) or self.evaluates_at(step)

    def next_refit(self, step: int) -> int:
        return next(filter(self.may_refit_at, count(step + 1)))

    def refits_at(self, step: int) -> bool:
        """Whether anything is sampled from that step's weights."""
        if self.recipe.algorithm.is_supervised:
            return self.recipe.needs_generator and self.evaluates_at(step)
        return self.may_refit_at(step) and (step + self._lead < self.recipe.steps or self.evaluates_at(step))

    def generates_ahead_at(self, step: int) -> bool:
        """Whether the next step is sampled from the weights that this step's refit replaces."""
        return (
            bool(self._lead) and self.may_refit_at(step) and 0 < step < self.recipe.steps and self.trains_at(step + 1)
        )

    @property
    def _lead(self) -> int:
        """1 if the step after a refit is sampled before it, so that the trainers have work meanwhile."""
        return int(self.overlaps and not self.recipe.rollout.partial)

    def remaining_steps(self, metrics: Sequence[Mapping[str, Any]], checkpoints: Collection[int]) -> range:
        """Step 0 is the first evaluation. The last step is not over until it is evaluated and has its checkpoint."""
        last = self.recipe.steps
        first = metrics[-1]["step"] + 1 if metrics else 0 if self.recipe.data.has_eval else 1
        is_evaluated = not self.evaluates_at(last) or bool(metrics and "eval/reward" in metrics[-1])
        return range(first if is_evaluated and last in (0, *checkpoints) else min(first, last), last + 1)

    def sampling_version(self, step: int, checkpoints: Collection[int]) -> int:
        """The policy version that samples `step`. No older than the last checkpoint, where a run may have changed."""
        refit = next(filter(self.may_refit_at, range(step - 1 - self._lead, 0, -1)), 0)
        return max(refit, 0, *(at for at in checkpoints if at < step))

    def current_round(self, step: int, groups: Sequence[GroupSummary], *, are_scored: bool) -> list[GroupId]:
        """The first round that lacks groups. Else the latest, or the next if too few groups have proved useful."""
        prompts, rounds = self.recipe.rollout.prompts, rounds_in(groups)
        sizes = Counter(group.id.round for group in groups)
        unfinished = next((round for round in range(rounds) if sizes[round] < prompts), rounds - 1)
        is_over = len(groups) == rounds * prompts and are_scored
        starts_another = not groups or (is_over and wants_another_round(groups, self.recipe))
        return [GroupId(step, rounds if starts_another else unfinished, slot) for slot in range(prompts)]

    def scoring_context(self, step: int, problems: int, is_evaluation: bool) -> ScoringContext:
        sampling = self.evaluation_sampling if is_evaluation else self.training_sampling
        epoch = 0.0 if is_evaluation else (step - 1) * self.recipe.rollout.prompts / problems
        votes = is_evaluation and sampling.completions > 1
        return ScoringContext(step, self.recipe.steps, sampling.max_new_tokens, epoch, keeps_answers=votes)

    @property
    def training_sampling(self) -> Sampling:
        settings = self.recipe.rollout
        return Sampling(
            self.recipe.group_size,
            settings.max_new_tokens,
            settings.temperature,
            settings.top_p,
            settings.top_k,
            settings.router_replay,
            settings.partial,
        )

    @property
    def evaluation_sampling(self) -> Sampling:
        settings = self.recipe.evaluate
        limit = settings.max_new_tokens or self.recipe.rollout.max_new_tokens
        if self.recipe.teacher and self.recipe.evaluates_by_loss:  # Only such samples estimate the divergence.
            return Sampling(1, limit, self.recipe.rollout.temperature)
        return Sampling(settings.samples, limit, settings.temperature, settings.top_p, settings.top_k)


def in_waves(groups: Sequence[Item], most_in_a_wave: int, engines: int) -> list[Sequence[Item]]:
    """Cuts a round into waves of equal size, as many for each engine. A wave is decoded and committed together."""
    waves = min(math.ceil(len(groups) / most_in_a_wave / engines) * engines, len(groups))
    return [groups[at * len(groups) // waves : (at + 1) * len(groups) // waves] for at in range(waves)]
