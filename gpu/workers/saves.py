"""The checkpoint under way. Each rank writes its share while training goes on, and the first then joins them."""

import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from checkpoints.files import scratch_beside
from checkpoints.run import Run
from checkpoints.store import Manifest
from gpu.workers.manager import WorkerGroup, WorkerManager
from grpo.algorithm.rollouts import Completion, Group

_SAMPLES, _PROMPT_TOKENS, _COMPLETION_TOKENS = 4, 384, 128


@dataclass
class _Save:
    draft: Manifest
    scratch: Path
    writers: WorkerGroup
    began: float
    is_joining: bool = False
    seconds: float = 0.0
    """What the workers have spent on it."""


class Saves:
    def __init__(self, run: Run, crew: WorkerManager) -> None:
        self._run, self._crew = run, crew
        self._save: _Save | None = None
        self.slowest: float | None = None
        """Seconds, of those so far."""

    def covers(self, step: int) -> bool:
        self.clear_lost()
        return step in self._run.folder.checkpoints.steps() or bool(self._save and self._save.draft.step == step)

    def begin(self, step: int) -> None:
        self.commit(wait=True)
        scratch, began = scratch_beside(self._run.folder.checkpoints.path(step)), time.monotonic()
        # With a pipeline, only its last stage knows the log-probabilities.
        witness = self._crew.call("checkpoint", self._crew.trainer.all("witness", self._samples(step)))[-1]
        draft = self._run.draft_manifest(step).model_copy(update={"witness": witness})
        self._save = save = _Save(draft, scratch, self._crew.trainer, began)
        self._crew.call("checkpoint", save.writers.all("begin_save", scratch, step))
        save.seconds = time.monotonic() - save.began

    def commit(self, *, wait: bool) -> None:
        """Commits the save under way if it is written, and raises if it has failed."""
        self.clear_lost()
        if (save := self._save) is None:
            return
        if not save.is_joining:
            shares = self._crew.call("checkpoint", save.writers.all("finished_save", wait))
            if None in shares:
                return
            files = {name: record for written, _ in shares for name, record in written.items()}
            draft = save.draft.model_copy(update={"files": files})
            self._crew.call("checkpoint", save.writers.calls("begin_joining", [(save.scratch, draft)]))
            save.is_joining, save.seconds = True, save.seconds + max(seconds for _, seconds in shares)
        is_quick = not self._run.recipe.checkpoint.consolidated
        if joined := self._crew.call("checkpoint", save.writers.calls("finished_joining", [(wait or is_quick,)]))[0]:
            (manifest, seconds), began = joined, time.monotonic()
            self._run.commit_checkpoint(save.scratch, manifest)
            self.slowest = max(self.slowest or 0, save.seconds + seconds + time.monotonic() - began)
            self._save = None

    def _samples(self, step: int) -> list[Group]:
        """A few of the latest rollouts, short enough for a CPU, and without their images."""
        latest = max((at for at in self._run.folder.rollouts.steps() if at <= step), default=0)
        entry, samples = self._run.folder.rollouts.read(latest), []
        for group in entry.groups[:_SAMPLES] if entry else ():
            # From both ends, as a model leans on its first tokens, whatever follows.
            prompt = np.delete(group.prompt_ids, slice(_PROMPT_TOKENS // 2, -_PROMPT_TOKENS // 2))
            first, cut = group.completions[0], slice(_COMPLETION_TOKENS)
            short = Completion(first.ids[cut], first.logprobs[cut], first.loss_mask[cut], "", truncated=False)
            samples.append(replace(group, prompt_ids=prompt, completions=(short,), images=()))
        return samples

    @property
    def is_under_way(self) -> bool:
        return self._save is not None

    def clear_lost(self) -> None:
        """What lost trainers had begun is cleared away, and their replay saves again."""
        if self._save and not self._crew.has(self._save.writers):
            shutil.rmtree(self._save.scratch, ignore_errors=True)
            self._save = None
