"""Everything that a recipe points to, read once when a run opens."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from checkpoints.base_model import SourceModel, fetch_model, with_weights
from checkpoints.checkpoint_model import described_checkpoint
from checkpoints.choice import named_checkpoint
from checkpoints.pinned_model import PINNED, pinned, was_changed_by_user
from checkpoints.reward_models import with_fetched_models
from checkpoints.run_folder import RunFolder, RunRecord
from grpo.algorithm.evaluations import percent
from grpo.algorithm.method_code import MethodCode
from grpo.algorithm.rollouts import Score
from grpo.config.former_defaults import with_former_defaults
from grpo.config.recipe import Recipe
from grpo.config.redaction import secrets_in
from grpo.config.user_code import CodeReader
from grpo.data.data_set import DataSet
from grpo.data.images.families import TAKING_IMAGES, family_of
from grpo.data.lengths import Examined
from grpo.data.mixture import Mixture
from grpo.data.problems import SetId, Split
from grpo.data.shapes import IMAGES
from grpo.data.splits import Splits, load_splits
from grpo.errors import BadInput
from grpo.planning.plan import Plan, length_limit
from grpo.rewards.code import RewardCode
from grpo.turns.calls import Schemas
from grpo.turns.code import TurnCode

_SAMPLED_ROWS = 50
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    workdir: Path
    model: SourceModel
    data: Splits
    rewards: RewardCode
    turn_code: TurnCode
    is_rehearsal: bool = False
    """For `grpoflow check`, which fetches no weights, and tries the rewards."""
    method_code: MethodCode = field(default_factory=MethodCode)
    teacher: SourceModel | None = None
    named_checkpoints: dict[str, str] = field(default_factory=dict)
    reward_commits: dict[str, str] = field(default_factory=dict)

    @property
    def fingerprints(self) -> dict[str, str | None]:
        later = {"method": self.method_code.fingerprint, "teacher": self.teacher.fingerprint if self.teacher else None}
        return {
            "data.train": self.data.train.fingerprint,
            "data.eval": self.data.eval.fingerprint,
            "rewards": self.rewards.fingerprint,
            "tools": self.turn_code.fingerprint,
        } | {key: value for key, value in later.items() if value}

    @property
    def used_splits(self) -> dict[Split, Mixture]:
        splits: dict[Split, Mixture] = {"train": self.data.train, "eval": self.data.eval}
        return {split: data for split, data in splits.items() if data and (self.recipe.steps or split == "eval")}

    @property
    def distinct_sets(self) -> list[DataSet]:
        """Those that are used, without a set for evaluation that has the name and the rewards of one for training."""
        found: dict[object, DataSet] = {}
        for data in (data for mixture in self.used_splits.values() for data in mixture.sets):
            found.setdefault((data.id.name, repr(self.rewards.of_sets[data.id])), data)
        return [*found.values()]

    @property
    def scored_sets(self) -> list[DataSet]:
        return [data for data in self.distinct_sets if self.rewards.of_sets[data.id]]

    @cached_property
    def shared_system_prompt(self) -> str | None:
        """If rows from all over the training data have the same."""
        firsts = [problem.messages[0] for data in self.data.train.sets for problem in data.spread(_SAMPLED_ROWS)]
        is_shared = firsts[0]["role"] == "system" and all(first == firsts[0] for first in firsts)
        return str(firsts[0]["content"]) if is_shared else None


@dataclass(frozen=True)
class Trial:
    origin: str
    reply: str
    score: Score


@dataclass(frozen=True)
class Survey:
    """What only the libraries can tell about the inputs."""

    plan: Plan
    examined: dict[Split, Examined]
    """For `train`, and for `eval` if there is one."""
    first_prompts: dict[SetId, str]
    trials: list[Trial]
    failed_trials: list[str]
    tool_format: str | None = None
    """That of the chat template, if it knows tools."""
    uses_chat_template: bool = True
    stop_tokens: dict[int, str] = field(default_factory=dict)
    config_changes: dict[str, Any] = field(default_factory=dict)
    """Where the model's tensors contradict its config."""
    model_warnings: list[str] = field(default_factory=list)
    teacher_config_changes: dict[str, Any] = field(default_factory=dict)
    tools: dict[SetId, Schemas] = field(default_factory=dict)


def read_inputs(recipe: Recipe, workdir: Path, earlier: RunRecord | None, *, is_rehearsal: bool = False) -> Inputs:
    recipe = with_former_defaults(recipe, earlier.former_defaults) if earlier else recipe
    recipe, named = _with_named_checkpoints(recipe, earlier)
    python_path = tuple(filter(None, recipe.cluster.variables.get("PYTHONPATH", "").split(os.pathsep)))
    reader = CodeReader(workdir, python_path, recipe.secrets, secrets_in(recipe.model_dump(), only_keys=True))
    rewards = RewardCode.read({one.id: one.rewards for one in recipe.sets}, reader)
    rewards, reward_commits = with_fetched_models(rewards, earlier.reward_commits if earlier else {})
    turn_code, method_code = TurnCode.read(recipe, reader), MethodCode.read(recipe.algorithm, reader)
    revisions = [[one.revision for one in known.sets] for known in (recipe, earlier.recipe if earlier else recipe)]
    commits = earlier.data_commits if earlier and revisions[0] == revisions[1] else {}
    name, revision = recipe.model.name, recipe.model.revision
    if earlier and (earlier.recipe.model.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.model.commit
    # The weights come last, so that a fault in the data shows before a long download.
    if own := None if _is_a_finished_evaluation(earlier, recipe) else _pinned_base(recipe, workdir):
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"name": own.name})})
    model = own or _described(name, revision, recipe.model.base)
    teacher, sees = _teacher(recipe, earlier), family_of(model.config_folder) is not None
    data = load_splits(
        recipe.data,
        recipe.evaluate.prompts,
        commits,
        sets=recipe.sets,
        sees_images=sees,
        has_agent=recipe.agent is not None,
        with_replies=[split for split in get_args(Split) if recipe.has_given_replies(split)],
    )
    if recipe.agent and data.has_images:
        raise BadInput("An `agent` cannot show images to the model. Set `data.image_column: false` to do without.")
    blind = {one.id for one in recipe.sets if one.reading["image_column"] is False}
    for one in (data.train if recipe.steps else data.eval).sets if recipe.data.strict else ():
        if one.id not in blind:
            _require_all_seen(one, sees=sees)
    model = model if is_rehearsal or own else with_weights(model)
    if teacher and not (is_rehearsal or teacher.folder.name == PINNED):
        with as_teachers_fault():
            teacher = with_weights(teacher)
    return Inputs(
        recipe, workdir, model, data, rewards, turn_code, is_rehearsal, method_code, teacher, named, reward_commits
    )


@contextmanager
def as_teachers_fault() -> Iterator[None]:
    """A teacher is read as a model is, and the messages must name the right setting."""
    try:
        yield
    except BadInput as error:
        raise BadInput(re.sub(r"`model\.(name|revision)`", r"`teacher.\1`", str(error))) from None


def _with_named_checkpoints(recipe: Recipe, earlier: RunRecord | None) -> tuple[Recipe, dict[str, str]]:
    """With the folders that `RUN/best` and `RUN/last` stand for. A run that has begun keeps those that it found."""
    stays = (
        earlier and RunFolder(Path(recipe.output)).has_begun(earlier) and not _is_a_finished_evaluation(earlier, recipe)
    )
    known = dict(earlier.named_checkpoints) if earlier and stays else {}

    def found(key: str, path: str) -> str:
        if path not in known and (checkpoint := named_checkpoint(key, path)) != path:
            known[path] = checkpoint
        return known.get(path, path)

    changes: dict[str, object] = {"branch_from": recipe.branch_from and found("branch_from", recipe.branch_from)}
    for key, section in {"model": recipe.model, "teacher": recipe.teacher}.items():
        changes[key] = section and section.model_copy(update={"name": found(f"{key}.name", section.name)})
    return recipe.model_copy(update=changes), known


def _is_a_finished_evaluation(earlier: RunRecord | None, recipe: Recipe) -> bool:
    """Asked for again, it must be of what the model's name stands for now, or it would show an old result as new."""
    return earlier is not None and earlier.state == "completed" and not recipe.steps


def _described(name: str, revision: str | None, base: str | None = None) -> SourceModel:
    """Without fetching any weights."""
    if name.startswith("/") and (Path(name) / "base").is_dir() and not (revision or base):
        return described_checkpoint(Path(name))
    if name.startswith("/") and RunFolder(Path(name)).record_file.exists():
        raise BadInput(f"`model.name`: {name} is a run folder. Add /model, /best or /last.")
    return fetch_model(name, revision, weights=False, base=base)


def _teacher(recipe: Recipe, earlier: RunRecord | None) -> SourceModel | None:
    if not (recipe.teacher and recipe.steps):
        return None
    then, revision = earlier.recipe.teacher if earlier else None, recipe.teacher.revision
    if earlier and earlier.teacher and then and (then.name, then.revision) == (recipe.teacher.name, revision):
        own, revision = (
            pinned(earlier.teacher, (folder := RunFolder(Path(recipe.output))).teacher),
            earlier.teacher.commit,
        )
        if own and folder.has_begun(earlier) and not was_changed_by_user(own):
            return own
    with as_teachers_fault():
        return _described(recipe.teacher.name, revision)


def _require_all_seen(train: DataSet, *, sees: bool) -> None:
    unseen = {*_OTHER_MEDIA, *IMAGES * (not sees)} & {name.lower() for name in train.columns}
    for problem in train.spread(_SAMPLED_ROWS) if unseen else ():
        for column in filter(problem.columns.get, sorted(unseen)):
            why = f" {TAKING_IMAGES}" if column in IMAGES else " Only text and images are supported."
            raise BadInput(
                f"{problem.origin}: the model would never see the column `{column}`.{why} "
                "To train without it, set `data.image_column: false` or `data.strict: false`."
            )


def _pinned_base(recipe: Recipe, workdir: Path) -> SourceModel | None:
    """The copy that the run, or the run that it branches from, has kept of the model by that name."""
    for path in (Path(recipe.output), *Path(recipe.branch_from or "").parents[1:2]):
        record = (folder := RunFolder(path)).read_record()
        # A relative name is made absolute only while its folder is there.
        names = recipe.model.name, os.path.realpath(workdir / recipe.model.name)
        if not (record and folder.has_begun(record) and (stored := record.recipe.model).name in names):
            continue
        model = record.model.model_copy(update={"name": stored.name})
        is_same = (stored.revision, stored.base) == (recipe.model.revision, recipe.model.base)
        if is_same and (own := pinned(model, path)):
            return None if was_changed_by_user(own) else own
    return None


def input_warnings(inputs: Inputs, survey: Survey) -> list[str]:
    recipe, plan, warnings = inputs.recipe, survey.plan, [*survey.model_warnings]
    for split, examined in survey.examined.items():
        data, limit = getattr(inputs.data, split), length_limit(recipe, plan.architecture, split)
        what = "conversation" if recipe.has_given_replies(split) else "prompt"
        if examined.too_long:
            among = f" among the {examined.count:,} that were examined" if examined.count < len(data) else ""
            warnings.append(
                f"Skipping {len(examined.too_long):,} {what}(s) of more than {limit:,} tokens{among}, "
                f"the first in {data[examined.too_long[0]].origin}."
            )
    if recipe.steps and (left_out := inputs.data.left_out):
        warnings.append(
            f"{len(left_out):,} training row(s) are left out, as their prompts are in the evaluation set. "
            f"The first is {left_out[0].origin}."
        )
    if share := inputs.data.trained_on:
        warnings.append(f"{percent(share)} of the evaluation prompts are trained on, so they are no test on new ones.")
    if recipe.rollout.partial and any(one.tools and not one.environment for one in recipe.sets_of("train")):
        warnings.append(
            "With `rollout.partial`, an episode goes on after its engine has died, in a new process. "
            "Your tools must not rely on what an earlier call has left in theirs."
        )
    if recipe.algorithm.is_supervised and (
        recipe.rollout.first_changed("group") or (recipe.rewards and not recipe.data.has_eval)
    ):
        warnings.append(
            "`sft` trains on one given reply a row. `rollout.group` has no use, and `rewards` only evaluate."
        )
    if plan.narrows_files and not recipe.steps:
        warnings.append(
            "The model's fp32 weights are rounded to the nearest bfloat16, which can undo a short training. "
            "Set `model.dtype=auto`, or evaluate what `grpoflow publish --dtype bfloat16` writes."
        )
    looks_for_images = any(one.reading["image_column"] is None for one in recipe.sets)
    if looks_for_images and not inputs.data.has_images and plan.architecture.sees_images:
        warnings.append("No row has an image. If they stand in a column of another name, set `data.image_column`.")
    return warnings
