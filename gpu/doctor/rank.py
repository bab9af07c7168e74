"""Base class of the doctor's workers, which join a process group as a run's trainers do."""

from pathlib import Path

from gpu.workers import ranks
from gpu.workers.rendezvous import GroupRank, Rendezvous
from grpo.planning.plan import Plan


class Rank:
    def __init__(self, plan: Plan, address: str) -> None:
        self.plan, self._address = plan, address
        ranks.use_address(address)

    def host_rendezvous(self, folder: Path | None) -> Rendezvous:
        return ranks.host_rendezvous(folder, self._address, self.plan.recipe.cluster.ports)

    def join(self, place: GroupRank) -> None:
        self.ranks = ranks.join(place, self.plan.device)
