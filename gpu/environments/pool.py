"""The tools and the environment as all ranks of an engine see them. The first runs them, and tells the others."""

from collections.abc import Hashable, Sequence

from gpu.environments.processes import AnsweredQuestion, EpisodeProcesses, Outcome
from gpu.generators.protocol import SampleId
from gpu.workers.ranks import Ranks
from grpo.data.problems import TRAIN, SetId
from grpo.turns.code import TurnCode
from grpo.turns.exchange import Question
from grpo.turns.settings import Turns

_ALONE = Ranks()


class EnvironmentPool:
    def __init__(self, code: TurnCode, turns: Turns, ranks: Ranks = _ALONE) -> None:
        is_empty = not code.definitions
        self.code, self.turns = code, None if is_empty else turns
        self._ranks = _ALONE if is_empty else ranks
        self._processes = None if is_empty or ranks.rank else EpisodeProcesses(code, turns.timeout)
        self.schemas = self._ranks.each(self._processes.schemas if self._processes else {})[0]
        """Of the tools of each set that has tools or an environment."""

    def ask(self, sample_id: SampleId, question: Question, seed: int, data_set: SetId = TRAIN) -> None:
        if self._processes:
            self._processes.ask(sample_id, question, seed, data_set)

    def answers(self, patience: float, *, at_least_one: bool) -> list[tuple[SampleId, Outcome]]:
        """In the order of the sample_ids. See `EpisodeProcesses.answers`."""
        return sorted(
            self._ranks.each(self._processes.answers(patience, at_least_one) if self._processes else {})[0].items()
        )

    def park(self, sample_id: SampleId, name: Hashable) -> None:
        if self._processes:
            self._processes.park(sample_id, name)

    def resume(
        self, sample_id: SampleId, name: Hashable, exchanges: Sequence[AnsweredQuestion], data_set: SetId
    ) -> bool:
        return self._ranks.each(not self._processes or self._processes.resume(sample_id, name, exchanges, data_set))[0]

    def end(self, sample_id: SampleId) -> None:
        if self._processes:
            self._processes.end(sample_id)

    def close(self) -> None:
        if self._processes:
            self._processes.close()


NO_ENVIRONMENTS = EnvironmentPool(TurnCode(), Turns())
