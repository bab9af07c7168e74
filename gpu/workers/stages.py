"""The stages' view of the workers. Each method first brings them to the version that it needs.

Usually they are there already. After a death it means: start new processes, load the last checkpoint, train again on
the journal's steps since, refit. That is the only recovery there is, and it also serves resume and Retry.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from checkpoints.run import Run
from gpu.refit.relay import relay_refit
from gpu.scorers.scorer import Scored, ToScore
from gpu.workers.manager import Underway, WorkerGroup, WorkerManager
from gpu.workers.rendezvous import GroupRank, Rendezvous
from gpu.workers.saves import Saves
from grpo.algorithm.batch import training_batch, worker_shares
from grpo.algorithm.rollouts import Assignment, Group, Sampling
from grpo.errors import Damaged, MicrobatchTooLarge, UnsoundStep
from grpo.rewards.arguments import ScoringContext

# A generator that has rounded the files its own way is awake, and needs a refit even for version 0.
_NO_STEPS_WEIGHTS = -1


@dataclass(frozen=True)
class _Generation:
    what: tuple[object, ...]
    team: WorkerGroup
    underway: Underway


class Workers:
    def __init__(self, run: Run) -> None:
        self._run, self._crew = run, WorkerManager(run)
        self.reservation, self.saves = self._crew.reservation, Saves(run, self._crew)
        self._generation: _Generation | None = None
        self._linked: tuple[WorkerGroup, WorkerGroup] | None = None
        self._plan = run.plan

    def start(self) -> None:
        crew, run = self._crew, self._run
        crew.fill()
        trainer, generator = crew.trainer, crew.generator
        if trainer.version is None and not generator.is_generating:  # Else one has taken its memory by the last fit.
            self._choose_fit()
        if trainer.version is None:
            self._put_generator_to_sleep()
            saved = run.last_checkpoint()
            checkpoint = run.folder.checkpoints.path(saved) if saved else None
            places = self._places(trainer, len(trainer.names))
            arguments = [(checkpoint, saved, place, self._plan.fit) for place in places]
            settings = crew.call("start", trainer.calls("start_trainer", arguments))[0]
            run.update(trainer_settings=settings, fit=self._plan.fit)
            trainer.version = saved
        if not generator.is_generating:
            # vLLM starts only if its whole share of the GPU is free, and a refit may have been cut short.
            crew.call("start", trainer.all("release_memory"))
            places = self._places(generator, run.plan.engine_size)
            starts = [(place, self.reservation.environment_code, self._plan.fit) for place in places]
            crew.call("start", generator.calls("start_generator", starts))
            generator.is_generating = True
            if generator is not trainer:
                generator.version = _NO_STEPS_WEIGHTS if run.plan.narrows_files else 0

    def begin_generating(self, version: int, assignments: Sequence[Assignment], sampling: Sampling) -> _Generation:
        """Returns at once. `generate` with the same arguments waits for it."""
        what, known = (version, assignments[0].id, sampling), self._generation
        if known is None or known.what != what or not self._crew.has(known.team):
            self.refit(version)
            team, size = self._crew.generator, self._run.plan.engine_size
            ranks = len(team.names)
            shares = [(version, assignments[rank // size :: ranks // size], sampling) for rank in range(ranks)]
            known = self._generation = _Generation(
                what, team, self._crew.submit("generate", team.calls("generate", shares))
            )
        return known

    def generate(
        self, version: int, assignments: Sequence[Assignment], sampling: Sampling
    ) -> tuple[list[Group], float]:
        """With the seconds that it took."""
        underway = self.begin_generating(version, assignments, sampling).underway
        self._generation = None
        groups = [group for share in self._crew.collect(underway) for group in share]
        return sorted(groups, key=lambda group: group.id), underway.ticket.seconds

    def score(self, groups: Sequence[ToScore], context: ScoringContext) -> Scored:
        self._crew.fill()
        calls = self._crew.teams["scorer"].all("score", groups, context, self._run.folder.score_log)
        scored: Scored = self._crew.call("score", calls)[0]
        return scored

    def train(self, step: int) -> dict[str, float]:
        """Its metrics, with the seconds of it that belong to other stages."""
        self.start()
        began = time.monotonic()
        self._put_generator_to_sleep()
        spent = {"time/refit": time.monotonic() - began}
        self._bring_trainer_to(step - 1)
        return self._apply(step) | spent

    def refit(self, version: int) -> None:
        self.start()
        crew = self._crew
        if crew.generator.version != version:
            self._bring_trainer_to(version)
        trainer, generator = crew.trainer, crew.generator
        if generator.version == version:
            return
        generator.version = None
        try:
            if self._run.plan.refit == "broadcast" and self._linked != (trainer, generator):
                self._link(trainer, generator)
            relay_refit(
                lambda method, arguments: crew.call("refit", trainer.calls(method, arguments)),
                lambda method, arguments: crew.call("refit", generator.calls(method, arguments)),
                version,
                self._run.plan.request,
            )
        except Exception:
            # It may be half awake, and holds on to the memory of a trainer that is gone.
            crew.drop(generator)
            if crew.has(trainer) and self._linked:  # A broadcast that nobody takes would block its GPU.
                with suppress(Exception):
                    crew.call("refit", trainer.calls("unlink", [()]))
            raise
        generator.version = version

    def begin_save(self, step: int) -> None:
        """Returns once the state is in host memory. `saves.commit` makes it a checkpoint."""
        if not self.saves.covers(step):
            self._bring_trainer_to(step)
        if not self.saves.covers(step):  # It may be by now, through the replay.
            self.saves.begin(step)

    def release(self) -> None:
        self._crew.release()
        self.saves.clear_lost()

    def _choose_fit(self) -> None:
        """All trainers need the same, so on other nodes the GPU with the least room decides."""
        crew, run, plan = self._crew, self._run, self._run.plan
        if plan.device == "cuda" and not run.recipe.cluster.is_local:
            found = crew.call("start", crew.trainer.all("hardware"))
            plan = plan.on(min(found, key=lambda own: own.gpu.free_bytes if own.gpu else 0), role="trainer")
        self._plan = plan.with_microbatch_limit(run.record.microbatch_limits.get(run.record.hardware or ""))

    def _learn_microbatch_limit(self, tokens: int) -> None:
        run = self._run
        if tokens < self._plan.fit.microbatch_tokens:
            self._plan = self._plan.with_microbatch_limit(tokens)
            limits = run.record.microbatch_limits | {run.record.hardware or "": tokens}
            run.update(microbatch_limits=limits, fit=self._plan.fit)
            run.warn(f"The GPU ran out of memory, so from now on a pass has at most {tokens:,} tokens.")

    def _places(self, team: WorkerGroup, size: int) -> list[GroupRank]:
        """Puts the team's ranks in groups of `size`."""
        rendezvous = self._rendezvous(team) if size > 1 else None
        return [GroupRank(rank % size, size, rendezvous, f"group {rank // size}") for rank in range(len(team.names))]

    def _rendezvous(self, host: WorkerGroup) -> Rendezvous:
        assert self.reservation.cluster
        folder = self.reservation.cluster.scratch if self._run.recipe.cluster.is_local else None
        rendezvous: Rendezvous = self._crew.call("start", host.calls("host_rendezvous", [(folder,)]))[0]
        return rendezvous

    def _link(self, trainer: WorkerGroup, generator: WorkerGroup) -> None:
        rendezvous, size = self._rendezvous(trainer), 1 + len(generator.names)
        places: list[tuple[Any, ...]] = [(GroupRank(rank, size, rendezvous, "refit"),) for rank in range(size)]
        self._crew.call("start", {**trainer.calls("link", places[:1]), **generator.calls("link", places[1:])})
        self._linked = trainer, generator

    def _put_generator_to_sleep(self) -> None:
        """If it shares the trainer's GPUs. Its weights are then gone, so it needs a refit even for version 0."""
        trainer, generator = self._crew.trainer, self._crew.generator
        if self._run.recipe.generator.colocated and generator is not trainer and generator.version is not None:
            generator.version = None
            self._crew.call("refit", generator.all("sleep"))

    def _bring_trainer_to(self, version: int) -> None:
        """Afterwards the trainer has its GPUs to itself."""
        crew = self._crew
        if "trainer" in crew.teams and (crew.trainer.version or 0) > version:
            crew.drop(crew.trainer)
        self.start()
        self._put_generator_to_sleep()
        held = crew.trainer.version
        assert held is not None
        for step in range(held + 1, version + 1):
            self._apply(step)
            if self._run.checkpoints_at(step) and not self._run.needs_rollouts_ahead(step):
                self.begin_save(step)

    def _apply(self, step: int) -> dict[str, float]:
        crew, run = self._crew, self._run
        entry = run.rollouts(step) if run.trains_at(step) else None
        if run.trains_at(step) and entry is None:
            run.rewind(step - 1, f"Step {step} cannot be trained again as it was.")
            raise Damaged(f"The journal has lost step {step}. Start the run again, and it goes on from there.")
        began, spent = time.monotonic(), {}
        if self._plan.saves_in_place and self.saves.is_under_way:
            self.saves.commit(wait=True)
            spent["time/checkpoint"] = time.monotonic() - began
        trainer = crew.trainer
        shares = worker_shares(training_batch(entry.groups, run.recipe) if entry else [], run.recipe)
        is_stale = entry is not None and entry.stamp.version < step - 1
        try:
            results = crew.call("train", trainer.calls("train", [(step, share, is_stale) for share in shares]))
        except UnsoundStep as fault:
            run.rewind(step - 1, fault)
            raise
        except MicrobatchTooLarge:
            self._learn_microbatch_limit(self._plan.fit.microbatch_tokens // 2)
            raise
        trainer.version = step
        metrics: dict[str, float] = results[0] | spent
        if shares[0]:  # A skipped step has no metrics.
            self._learn_microbatch_limit(int(metrics["microbatch_tokens"]))
        return metrics
