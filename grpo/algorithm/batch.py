"""Which of a step's groups are trained on, and in which update. With dynamic sampling, a step has several rounds."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from grpo.algorithm.advantages import deviation
from grpo.algorithm.rollouts import Group
from grpo.config.recipe import Recipe


def rounds_in(groups: Sequence[Group]) -> int:
    return groups[-1].id.round + 1 if groups else 0


def wants_another_round(groups: Sequence[Group], recipe: Recipe) -> bool:
    """Of scored groups."""
    useful = sum(group.has_spread(recipe.algorithm.spread_of) for group in groups)
    return useful < recipe.rollout.prompts and rounds_in(groups) < recipe.algorithm.method.rounds


def training_batch(groups: Sequence[Group], recipe: Recipe) -> list[Group]:
    """The first groups whose rewards differ. If the rounds ran out before there were enough, others fill the batch."""
    by_use = sorted(groups, key=lambda group: not group.has_spread(recipe.algorithm.spread_of))
    chosen = sorted(by_use[: recipe.rollout.prompts], key=lambda group: group.id)
    spread = deviation([reward for group in chosen for reward in group.rewards()])
    return [replace(group, batch_deviation=spread) for group in chosen]


def update_shares(batch: Sequence[Group], updates: int) -> list[list[Group]]:
    """By place in the batch, which is the slot unless dynamic sampling has replaced groups."""
    return [list(batch[share::updates]) for share in range(updates)]


def worker_shares(batch: Sequence[Group], recipe: Recipe) -> list[list[list[Group]]]:
    """By trainer, and then by update. A skipped step has no updates."""
    updates = update_shares(batch, recipe.algorithm.updates) if batch else []
    trainer = recipe.trainer
    dealt = [_balanced(groups, trainer.replicas, bool(recipe.algorithm.kl)) for groups in updates]
    replicas = [trainer.megatron.replica_of(rank, trainer.workers) for rank in range(trainer.workers)]
    return [[update[replica] for update in dealt] for replica in replicas]


def _balanced(groups: Sequence[Group], workers: int, has_kl: bool) -> list[list[Group]]:
    """The largest group first, each to the worker with the fewest tokens so far."""

    def tokens(group: Group) -> int:
        is_skipped = not has_kl and not group.has_spread()
        return 1 if is_skipped else len(group.prompt_ids) + sum(len(c.ids) for c in group.completions)

    loads = [(0, rank) for rank in range(workers)]
    shares: list[list[Group]] = [[] for _ in loads]
    for group in sorted(groups, key=tokens, reverse=True):
        load, rank = loads[0]
        shares[rank].append(group)
        heapq.heapreplace(loads, (load + tokens(group), rank))
    return [sorted(share, key=lambda group: group.id) for share in shares]
