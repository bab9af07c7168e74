"""What the doctor's workers have in common: they form a group as a run's trainers do."""

from pathlib import Path

from gpu import ranks
from gpu.meeting import Meeting, Place
from grpo.plan import Plan


class Rank:
    def __init__(self, plan: Plan, address: str) -> None:
        self.plan, self._address = plan, address
        ranks.use_address(address)

    def host_meeting(self, folder: Path | None) -> Meeting:
        return ranks.host_meeting(folder, self._address, self.plan.recipe.cluster.ports)

    def join(self, place: Place) -> None:
        self.ranks = ranks.join(place, self.plan.device)
