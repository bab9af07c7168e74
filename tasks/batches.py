"""What a step's rollouts, or its evaluation, still need: the groups to generate, and those to score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from checkpoints.inputs import Inputs, Survey
from checkpoints.journal.entry import Entry, Stamp, StoredGroup
from checkpoints.journal.journal import Journal
from checkpoints.run_folder import RunFolder
from checkpoints.run_log import RunLog
from grpo.algorithm.batch import training_batch
from grpo.algorithm.estimates import passes
from grpo.algorithm.metrics import rollout_metrics
from grpo.algorithm.order import ProblemOrder, Resting, RestingOrder, SetShare
from grpo.algorithm.rollouts import Assignment, GroupId, Sampling
from grpo.algorithm.seeding import evaluation_seed, sampling_seed
from grpo.data.mixture import Mixture
from grpo.data.problems import SetId, Split
from grpo.errors import Damaged
from grpo.planning.intake import Intake, Wave
from grpo.planning.schedule import Schedule, in_waves
from grpo.rewards.arguments import ScoringContext


class Batches(ABC):
    """One batch a step, in one journal."""

    journal: Journal
    data: Mixture
    split: Split
    sampling: Sampling
    settings: str
    """The fingerprint of the settings that the entries must have been made with."""

    def __init__(self, inputs: Inputs, survey: Survey, folder: RunFolder, log: RunLog) -> None:
        self._inputs, self._recipe, self._survey, self._folder, self._log = inputs, inputs.recipe, survey, folder, log
        self._schedule = Schedule(inputs.recipe)

    @abstractmethod
    def current_round(self, step: int) -> list[GroupId]:
        """The groups that are being generated or, if there are none, the latest that were."""

    @abstractmethod
    def problem_index(self, group: GroupId) -> int: ...

    @abstractmethod
    def seed(self, group: GroupId) -> int: ...

    @abstractmethod
    def version(self, step: int) -> int:
        """The policy version that samples this step, if the step has no entry yet."""

    @abstractmethod
    def is_applied(self, step: int) -> bool:
        """Whether the run has used the batch, which then stays as it is."""

    @abstractmethod
    def for_the_teacher(self, entry: Entry) -> list[StoredGroup]:
        """The groups that need a teacher's log-probabilities."""

    @cached_property
    def are_given(self) -> bool:
        """Whether the completions come from the data."""
        return self._recipe.has_given_replies(self.split)

    @cached_property
    def shares(self) -> dict[SetId, float]:
        """Of each set in a batch."""
        pairs = zip(self._recipe.sets_of(self.split), self.data.sets, strict=True)
        weights = {one.id: one.weight if self.split == "train" else len(data) for one, data in pairs}
        return {data_set: weight / sum(weights.values()) for data_set, weight in weights.items()}

    def lacking_teacher_scores(self, step: int) -> list[StoredGroup]:
        entry = self.entry(step) if self._recipe.teacher else None
        return [group for group in self.for_the_teacher(entry) if not group.summary.has_teacher_scores] if entry else []

    def entry(self, step: int) -> Entry | None:
        """Sets aside an entry that is damaged, or comes from other settings."""
        reason: object
        try:
            entry = self.journal.entry(step)
            while self.journal.damaged_commits:
                self._log.warn(f"{self.journal.damaged_commits.pop()} Its groups are generated again.")
            if entry and entry.stamp.settings != self.settings:
                reason = "Sampling or training settings have changed."
            elif entry and entry.stamp.environment != self._environment and not self.is_applied(step):
                reason = "The tools or the environment have changed."
            else:
                return entry
        except Damaged as damage:
            reason = damage
        self._folder.set_step_aside(self.journal, step, reason)
        return None

    def intake(self, step: int) -> Intake | None:
        """What the engines are to generate now, if anything."""
        plan, size = self._survey.plan, 0
        waves: list[Wave] = []
        for own in self._sampled_together(step):
            missing, round = set(self.missing(own)), self.current_round(own)
            # Cut from the whole round, so that a repeated wave is as it was.
            whole = in_waves(round, plan.groups_in_a_wave(self.sampling.completions), plan.engines) if missing else ()
            waves += filter(None, ([group for group in wave if group in missing] for wave in whole))
            size += len(round) * bool(missing)
        return Intake(waves, size) if waves else None

    def workspace(self, intake: Intake) -> Path:
        """The folder that the engines read from and write to. The last step's is there the longest."""
        return self.journal.commits(max(intake.free))

    def stamp(self, step: int) -> Stamp:
        entry = self.entry(step)
        return entry.stamp if entry else Stamp(self.version(step), self.settings, environment=self._environment)

    def missing(self, step: int) -> list[GroupId]:
        """The groups that are to be generated now."""
        entry = self.entry(step)
        stored = {summary.id for summary in entry.summaries} if entry else set()
        return [group for group in self.current_round(step) if group not in stored]

    def lacking(self, step: int) -> int:
        return len(self.missing(step))

    def unscored(self, step: int) -> list[StoredGroup]:
        entry = self.entry(step)
        return entry.unscored(self._inputs.rewards.fingerprint) if entry else []

    def are_generated_and_scored(self, step: int) -> bool:
        return not (self.unscored(step) or self.lacking(step))

    def has_gaps(self, step: int) -> bool:
        """Whether a round has begun, and some of its groups are not there."""
        entry, missing = self.entry(step), self.missing(step)
        return bool(entry and missing and missing[0].round <= entry.groups[-1].summary.id.round)

    def assignment(self, group: GroupId) -> Assignment:
        at = self.problem_index(group)
        return Assignment(group, at, self.data[at], self.seed(group))

    def scoring_context(self, step: int) -> ScoringContext:
        return self._schedule.scoring_context(step, len(self.data), self.split == "eval")

    def _sampled_together(self, step: int) -> Sequence[int]:
        """The steps from this one on that one version of the policy samples."""
        return [step]

    @cached_property
    def _environment(self) -> str | None:
        return self._inputs.turn_code.fingerprint


class TrainingBatches(Batches):
    split = "train"

    def __init__(self, inputs: Inputs, survey: Survey, folder: RunFolder, log: RunLog) -> None:
        super().__init__(inputs, survey, folder, log)
        self.journal, self.data, self.settings = folder.rollouts, inputs.data.train, survey.plan.fingerprint
        self.sampling = self._schedule.training_sampling
        self._solved = folder.solved.read() if self._recipe.data.rest_solved else {}

    @cached_property
    def _order(self) -> ProblemOrder:
        recipe, too_long = self._recipe, self._survey.examined["train"].too_long
        sets = [
            SetShare(len(data), one.weight, one.id.name) for data, one in zip(self.data.sets, recipe.sets, strict=False)
        ]
        if not recipe.data.rest_solved:
            return ProblemOrder(recipe.seed, recipe.rollout.prompts, sets, too_long)
        resting = Resting(recipe.data.rest_solved, 1 + recipe.rollout.staleness, self._solved_in)
        return RestingOrder(recipe.seed, recipe.rollout.prompts, sets, too_long, resting)

    def _solved_in(self, step: int) -> list[int]:
        return self._solved.get(step, []) if self._schedule.trains_at(step) else []

    def note_solved(self, step: int, entry: Entry) -> None:
        """Before the step counts as applied, since later prompts follow from this."""
        if isinstance(self._order, RestingOrder):
            marks = self._recipe.pass_marks("train")
            failed = {
                g.problem_index
                for g in entry.summaries
                if not all(passes(c.score, marks[g.set]) for c in g.completions)
            }
            self._solved[step] = sorted({group.problem_index for group in entry.summaries} - failed)
            self._folder.solved.add(step, self._solved[step])
            self._order.results_changed(step)

    def metrics_of(self, step: int, entry: Entry) -> dict[str, float | None]:
        rested = {"rested": self._order.passed_over(step)} if self._recipe.data.rest_solved else {}
        return rollout_metrics(entry.summaries, are_given=self.are_given) | rested

    def for_the_teacher(self, entry: Entry) -> list[StoredGroup]:
        chosen = {summary.id for summary in training_batch(entry.summaries, self._recipe)}
        return [group for group in entry.groups if group.summary.id in chosen]

    def are_needed(self, step: int) -> bool:
        """Whether `generate` or `score` has work to do before the step can be trained."""
        return self._schedule.trains_at(step) and not self.is_applied(step) and not self.are_generated_and_scored(step)

    def are_needed_ahead(self, step: int) -> bool:
        """With staleness, the next step is sampled before this one is applied, and no checkpoint may pass it by."""
        return self._schedule.generates_ahead_at(step) and bool(self.lacking(step + 1))

    def can_be_replayed(self, step: int) -> bool:
        """With the scores that it was trained with, whatever the rewards are now."""
        entry = self.entry(step)
        is_whole = entry is not None and entry.stamp.scored == len(entry.groups) and not self.has_gaps(step)
        is_whole = is_whole and not self.lacking_teacher_scores(step)
        return is_whole if self._schedule.trains_at(step) else entry is None

    def out_of_turn(self, step: int) -> frozenset[GroupId]:
        """The groups that the steps up to this one have although their id is later, or lack although it is not."""
        return frozenset()

    def current_round(self, step: int) -> list[GroupId]:
        entry = self.entry(step)
        return self._schedule.current_round(step, entry.summaries if entry else [], are_scored=not self.unscored(step))

    def problem_index(self, group: GroupId) -> int:
        return self._order.problem_index(group)

    def seed(self, group: GroupId) -> int:
        return sampling_seed(self._recipe.seed, group)

    def version(self, step: int) -> int:
        return self._schedule.sampling_version(step, self._folder.checkpoints.steps())

    def is_applied(self, step: int) -> bool:
        return step <= self._log.record.step

    def _sampled_together(self, step: int) -> Sequence[int]:
        later = takewhile(lambda own: self.version(own) == self.version(step), range(step, self._recipe.steps + 1))
        versions = {
            own: self._version_to_go_on(own) for own in filter(self._schedule.trains_at, later) if self.lacking(own)
        }
        return [*takewhile(lambda own: versions[own] == versions[min(versions)], versions)]

    def _version_to_go_on(self, step: int) -> int:
        """An unfinished entry starts over if no engine can get the weights that began it."""
        if self.stamp(step).version < self.version(step):  # Trainers start from the last checkpoint.
            self._folder.set_step_aside(self.journal, step, "The weights that began to sample it are gone.")
        return self.stamp(step).version


class EvaluationBatches(Batches):
    split = "eval"

    def __init__(self, inputs: Inputs, survey: Survey, folder: RunFolder, log: RunLog) -> None:
        super().__init__(inputs, survey, folder, log)
        self.journal, self.data, self.settings = (
            folder.evaluations,
            inputs.data.eval,
            survey.plan.evaluation_fingerprint,
        )
        self.sampling = self._schedule.evaluation_sampling

    def for_the_teacher(self, entry: Entry) -> list[StoredGroup]:
        return entry.groups if self._recipe.evaluates_by_loss else []

    def current_round(self, step: int) -> list[GroupId]:
        skipped = set(self._survey.examined["eval"].too_long)
        return [GroupId(step, 0, at) for at in range(len(self.data)) if at not in skipped]

    def problem_index(self, group: GroupId) -> int:
        return group.slot

    def seed(self, group: GroupId) -> int:
        return evaluation_seed(self._recipe.seed, group.slot)

    def version(self, step: int) -> int:
        return step

    def is_applied(self, step: int) -> bool:
        return any(line["step"] == step and "eval/reward" in line for line in reversed(self._log.metrics))
