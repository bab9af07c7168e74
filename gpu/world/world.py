"""The tools and the environment as all ranks of an engine see them. The first runs them, and tells the others."""

from gpu.generators.protocol import Seat
from gpu.ranks import Ranks
from gpu.world.processes import EpisodeProcesses
from grpo.errors import EnvironmentFailed
from grpo.turns.code import WorldCode
from grpo.turns.exchange import Answer, Question
from grpo.turns.settings import Turns

_ALONE = Ranks()


class World:
    def __init__(self, code: WorldCode, turns: Turns, ranks: Ranks = _ALONE) -> None:
        is_empty = not code.definitions
        self.turns, self.has_environment = None if is_empty else turns, code.environment is not None
        self._ranks = _ALONE if is_empty else ranks
        self._processes = None if is_empty or ranks.rank else EpisodeProcesses(code, turns.timeout)
        self.schemas = self._ranks.each(self._processes.schemas if self._processes else {})[0]

    def ask(self, seat: Seat, question: Question, seed: int) -> None:
        if self._processes:
            self._processes.ask(seat, question, seed)

    def answers(self, patience: float, *, at_least_one: bool) -> list[tuple[Seat, Answer | EnvironmentFailed]]:
        """In the order of the seats. See `EpisodeProcesses.answers`."""
        return sorted(
            self._ranks.each(self._processes.answers(patience, at_least_one) if self._processes else {})[0].items()
        )

    def end(self, seat: Seat) -> None:
        if self._processes:
            self._processes.end(seat)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


NO_WORLD = World(WorldCode(), Turns())
