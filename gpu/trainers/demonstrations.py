"""For `sft`: the trainers themselves turn rows into groups, and commit them to the journal as an engine would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.group_files import new_commit
from checkpoints.journal.handouts import read_handout
from gpu.generators.jobs import GenerationJob
from gpu.trainers.accumulation import within_memory
from gpu.trainers.protocol import Trainer
from grpo.data.demonstrations import demonstration_group
from grpo.data.problems import SetId
from grpo.data.settings import Data
from grpo.data.tokenizer import Tokenizer
from grpo.turns.calls import Schemas


class DemonstrationWriter:
    def __init__(self, trainer: Trainer, model_folder: Path, settings: Data, name: str) -> None:
        self._trainer, self._tokenizer, self._name = trainer, Tokenizer(model_folder, settings), name

    def write(
        self, job: GenerationJob, positions: Sequence[int], tools: Mapping[SetId, Schemas], *, with_logprobs: bool
    ) -> list[StoredGroup]:
        """All ranks call it together, each with its replica's rows. The log-probabilities give a held-out loss."""
        trainer, groups = self._trainer, []
        for position in positions if with_logprobs or trainer.speaks_for_its_copy else ():
            assignment = read_handout(job.assignments, position)
            tokenizer = self._tokenizer.with_tools(tools.get(assignment.problem.set, {}))
            groups.append(demonstration_group(assignment, tokenizer, job.stamp.version))
        if with_logprobs:
            found = within_memory(trainer, groups, lambda: trainer.logprobs(groups))
            trainer.discard()
            groups = [
                replace(
                    group, completions=tuple(replace(c, logprobs=found[c] * c.loss_mask) for c in group.completions)
                )
                for group in (groups if trainer.speaks_for_its_copy else ())
            ]
        return new_commit(job.assignments.parent, self._name, groups, job.stamp)
