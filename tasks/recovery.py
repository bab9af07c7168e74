"""Brings the trainers and the engines to the version that a stage needs.

Usually they are there already. After a death it means: start new processes, load the last checkpoint, train again on
the journal's steps since, refit. That is the only recovery there is, and it also serves resume and Retry.
"""

from collections.abc import Collection, Sequence

from checkpoints.journal.entry import StoredGroup
from gpu.generators.jobs import GenerationJob
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.manager import WorkerManager
from gpu.workers.policy import PolicyWorkers
from grpo.clock import awake
from grpo.errors import Damaged, MicrobatchTooLarge, UnsoundStep
from tasks.rewinding import keep_what_can_be_replayed, rewind
from tasks.run import Run
from tasks.saves import Saves, prune_checkpoints


class Recovery:
    def __init__(self, run: Run, manager: WorkerManager, saves: Saves) -> None:
        self._run, self._manager, self._saves = run, manager, saves
        self._policy = PolicyWorkers(manager, run.plan, self._after_early_fault)
        self._has_trainers = "trainer" in run.plan.roles

    def start(self) -> None:
        """Starts all workers. The trainers may find a checkpoint damaged, and the run then goes back further."""
        self._manager.fill("trainer", "generator", "teacher", "scorer")
        if self._has_trainers:
            saved = self._run.folder.checkpoints.steps()
            version = self._start_trainers()
            if saved != self._run.folder.checkpoints.steps():
                keep_what_can_be_replayed(self._run, version)
            prune_checkpoints(self._run)
        self._policy.start_engines()
        self._run.require_the_same_model()

    def engines_with(self, version: int) -> list[ModelWorkerGroup]:
        """The live engines that hold that version. If there are too few, new ones are started and refitted."""
        if len(self._policy.engines_with(version)) < (self._run.plan.engines if self._run.plan.in_lockstep else 1):
            self.refit(version)
        return self._policy.engines_with(version)

    def refit(self, version: int) -> None:
        """Lost engines are replaced here."""
        self._manager.fill("trainer", "generator")
        if self._has_trainers:
            self._start_trainers()
        self._policy.start_engines()
        if self._has_trainers and len(self._policy.engines_with(version)) < self._run.plan.engines:
            self._bring_trainers_to(version)
            self._policy.start_engines()  # If they share the trainers' processes, which may be new.
            self._policy.refit()
        self._run.require_the_same_model()

    def write_demonstrations(
        self, job: GenerationJob, positions: Sequence[int], *, with_logprobs: bool
    ) -> list[StoredGroup]:
        if with_logprobs:
            self._bring_trainers_to(job.stamp.version)
        else:
            self._start_trainers()
        try:
            return self._policy.write_demonstrations(
                job, positions, self._run.survey.tools, with_logprobs=with_logprobs
            )
        except MicrobatchTooLarge:
            self._learn_microbatch_limit(self._policy.plan.fit.microbatch_tokens // 2)
            raise

    def train_early(self, step: int, scored: Collection[StoredGroup]) -> None:
        self._policy.train_early(step, self._run.folder.rollouts.folder, scored)

    def train(self, step: int) -> dict[str, float]:
        """Returns the step's metrics, with the seconds of it that belong to other stages."""
        began = awake()
        self._policy.put_engines_to_sleep()
        spent = {"time/refit": awake() - began}
        self._bring_trainers_to(step - 1)
        return self._apply(step) | spent

    def begin_save(self, step: int) -> None:
        """Returns once the state is in host memory."""
        if not self._saves.covers(step):
            self._bring_trainers_to(step)
        if not self._saves.covers(step):  # It may be by now, through the replay.
            self._saves.begin(self._policy.trainers, step)

    def _start_trainers(self) -> int:
        """From the newest whole checkpoint, unless they are running. Returns the version that they hold."""
        run, policy, store = self._run, self._policy, self._run.folder.checkpoints
        if self._manager.trainers is None:
            self._saves.finish(wait=False)  # If a full disk has ended them, new ones would fare no better.
            self._manager.fill("trainer")
        if (version := policy.trainers.version) is None:
            policy.choose_fit(run.log.record.microbatch_limits.get(run.log.record.hardware or ""))
            version = store.whole(max, run.folder.set_aside, policy.verify_checkpoint) or 0
            settings = policy.start_trainers(store.path(version) if version else None, version)
            run.require_the_same_model()
            run.log.update(trainer_settings=settings, fit=policy.plan.fit)
        return version

    def _bring_trainers_to(self, version: int) -> None:
        """Restores and replays until they hold that version. Colocated engines are put to sleep."""
        run, trainers = self._run, self._manager.trainers
        if trainers and (trainers.version or 0) > version:
            self._manager.drop(trainers)
        held = self._start_trainers()
        self._policy.put_engines_to_sleep()
        began = awake()
        for step in range(held + 1, version + 1):
            replayed = self._apply(step)
            run.log.fill_in(step, {name: value for name, value in replayed.items() if not name.startswith("time/")})
            if run.schedule.checkpoints_at(step) and not run.rollouts.are_needed_ahead(step):
                self.begin_save(step)
        if held < version:
            steps = f"step {version}" if version == held + 1 else f"steps {held + 1} to {version}"
            message = f"Trained {steps} again, on the rollouts and scores in the journal."
            run.log.tell("replayed", message, seconds=round(awake() - began, 1))

    def _apply(self, step: int) -> dict[str, float]:
        run, policy = self._run, self._policy
        began, spent = awake(), {}
        if policy.plan.saves_in_place and self._saves.is_under_way:
            self._saves.finish(wait=True)
            spent["time/checkpoint"] = awake() - began
        try:
            entry = run.rollouts.entry(step) if run.schedule.trains_at(step) else None
            if run.schedule.trains_at(step) and not run.rollouts.can_be_replayed(step):
                raise Damaged(f"The journal has lost step {step}.")
            metrics = policy.train(step, run.folder.rollouts.folder, entry)
        except Damaged as damage:
            run.folder.rollouts.forget(step)
            keep_what_can_be_replayed(run, step - 1)
            raise Damaged(f"{damage} Start the run again, and it goes on from there.") from None
        except UnsoundStep as fault:
            rewind(run, step - 1, fault)
            raise
        except MicrobatchTooLarge:
            self._learn_microbatch_limit(policy.plan.fit.microbatch_tokens // 2)
            raise
        if entry:
            self._learn_microbatch_limit(int(metrics["microbatch_tokens"]))
        return metrics | spent

    def _after_early_fault(self, fault: Exception) -> None:
        self._run.log.note_fault(fault)
        if isinstance(fault, MicrobatchTooLarge):
            self._learn_microbatch_limit(self._policy.plan.fit.microbatch_tokens // 2)

    def _learn_microbatch_limit(self, tokens: int) -> None:
        log, policy = self._run.log, self._policy
        if tokens < policy.plan.fit.microbatch_tokens:
            policy.plan = policy.plan.with_microbatch_limit(tokens)
            limits = log.record.microbatch_limits | {log.record.hardware or "": tokens}
            log.update(microbatch_limits=limits, fit=policy.plan.fit)
            log.warn(f"The GPU ran out of memory, so from now on a pass has at most {tokens:,} tokens.")
