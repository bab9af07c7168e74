"""Which of a step's groups are trained on, in which update, and by which replica of the trainer."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from grpo.algorithm.advantages import deviation
from grpo.algorithm.rollouts import Group, GroupId, Score
from grpo.algorithm.summaries import GroupSummary, summary_of
from grpo.config.recipe import Recipe

# Each part of a split group computes the prompt again, so a split has to save at least this share of the time.
_LEAST_GAIN = 0.1


@dataclass(frozen=True)
class GroupPart:
    """The completions of a group that one replica trains on, with all that decides their advantages."""

    id: GroupId
    completions: Sequence[int]
    rewards: list[float | None]
    """The rewards of the whole group."""
    batch_deviation: float
    parts: list[dict[str, float | None]] | None = None
    """Each reward's own scores, which only a custom advantage can ask for."""

    def of(self, group: Group) -> Group:
        whole = group.with_scores(map(Score, self.rewards, self.parts or [{}] * len(self.rewards)))
        return replace(
            group,
            completions=tuple(whole.completions[at] for at in self.completions),
            whole=whole.outcomes(),
            places=self.completions,
            batch_deviation=self.batch_deviation,
        )


Share = list[list[GroupPart]]
"""What one replica trains on in each update of a step."""


def rounds_in(groups: Sequence[GroupSummary]) -> int:
    """With dynamic sampling, a step has several rounds."""
    return groups[-1].id.round + 1 if groups else 0


def wants_another_round(groups: Sequence[GroupSummary], recipe: Recipe) -> bool:
    """The groups must be scored."""
    useful = sum(group.has_spread(recipe.algorithm.spread_of) for group in groups)
    return useful < recipe.rollout.prompts and rounds_in(groups) < recipe.algorithm.method.rounds


def training_batch(groups: Sequence[GroupSummary], recipe: Recipe) -> list[GroupSummary]:
    """The first groups whose rewards differ. If the rounds ran out before there were enough, others fill the batch."""
    by_use = sorted(groups, key=lambda group: not group.has_spread(recipe.algorithm.spread_of))
    return sorted(by_use[: recipe.rollout.prompts], key=lambda group: group.id)


def needs_whole_batch(recipe: Recipe) -> bool:
    """Whether a group's gradient depends on the others of its step."""
    algorithm, method = recipe.algorithm, recipe.algorithm.method
    return method.rounds > 1 or method.scale == "batch" or algorithm.optimizer_steps > 1 or bool(algorithm.advantage)


def filling_a_pass(groups: Sequence[GroupSummary], recipe: Recipe, microbatch_tokens: int) -> int | None:
    """How many of the first groups give each replica a full micro-batch, if all of them do."""
    totals = accumulate(_cost(group, range(len(group.completions)), recipe) for group in groups)
    enough = microbatch_tokens * recipe.trainer.replicas
    return next((count for count, tokens in enumerate(totals, 1) if tokens >= enough), None)


def replica_shares(batch: Sequence[GroupSummary], recipe: Recipe) -> list[Share]:
    """Assigns groups to updates round-robin. A skipped step has an empty batch, and no updates."""
    spread, updates = deviation([reward for group in batch for reward in group.rewards()]), recipe.algorithm.updates
    dealt = [_balanced(batch[update::updates], spread, recipe) for update in range(updates if batch else 0)]
    return [[update[replica] for update in dealt] for replica in range(recipe.trainer.replicas)]


def worker_shares(groups: Sequence[Group], recipe: Recipe) -> list[list[list[Group]]]:
    """As `replica_shares`, for groups that are in memory, and by rank."""
    by_id, trainer = {group.id: group for group in groups}, recipe.trainer
    shares = replica_shares([*map(summary_of, groups)], recipe)
    replicas = (trainer.megatron.replica_of(rank, trainer.workers) for rank in range(trainer.workers))
    return [[[part.of(by_id[part.id]) for part in update] for update in shares[replica]] for replica in replicas]


def _balanced(groups: Sequence[GroupSummary], spread: float, recipe: Recipe) -> list[list[GroupPart]]:
    """Whole groups if they give the replicas about as many tokens each. Otherwise the large ones are split."""
    replicas = recipe.trainer.replicas
    whole = [_cost(group, range(len(group.completions)), recipe) for group in groups]
    best: tuple[float, list[list[GroupPart]]] = math.inf, []
    for most in (math.inf, sum(whole) / replicas, sum(whole) / replicas / 2):
        parts = [
            (_part(group, completions, spread, recipe), _cost(group, completions, recipe))
            for group, tokens in zip(groups, whole, strict=True)
            for completions in _split(group, math.ceil(tokens / most) if tokens > max(most, 1) else 1)
        ]
        load, bins = evenly_packed([tokens for _, tokens in parts], replicas)
        if load < (1 - _LEAST_GAIN) * best[0]:
            best = load, [[parts[at][0] for at in members] for members in bins]
    return best[1]


def _part(group: GroupSummary, completions: Sequence[int], spread: float, recipe: Recipe) -> GroupPart:
    parts = [c.score.parts for c in group.completions] if recipe.algorithm.advantage else None
    return GroupPart(group.id, completions, group.rewards(), spread, parts)


def _cost(group: GroupSummary, completions: Sequence[int], recipe: Recipe) -> int:
    is_skipped = not (recipe.trains_without_advantage or recipe.algorithm.advantage or group.has_spread())
    return 1 if is_skipped else group.prompt_tokens + sum(group.completions[at].tokens for at in completions)


def _split(group: GroupSummary, count: int) -> list[Sequence[int]]:
    if count == 1:
        return [range(len(group.completions))]
    return [members for members in evenly_packed([c.tokens for c in group.completions], count)[1] if members]


def evenly_packed(sizes: Sequence[int], count: int) -> tuple[int, list[list[int]]]:
    """Puts each item, the largest first, in the emptiest bin. Returns the largest load, and each bin's items."""
    loads = [(0, at) for at in range(count)]
    bins: list[list[int]] = [[] for _ in loads]
    for item in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        load, at = loads[0]
        bins[at].append(item)
        heapq.heapreplace(loads, (load + sizes[item], at))
    return max(loads)[0], [sorted(members) for members in bins]


def losses_allowed(completions: int, at_once: int) -> int:
    """How many completions may lose their reward to crashes or timeouts: a tenth, or all that one failure hits."""
    return max(math.ceil(completions / 10), at_once)
