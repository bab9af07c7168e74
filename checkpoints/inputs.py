"""Everything that a recipe points to, read once when a run opens."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoints.base_model import SourceModel, fetch_model, with_weights
from checkpoints.pinned_model import pinned, was_changed_by_user
from checkpoints.run_folder import RunFolder, RunRecord
from grpo.algorithm.evaluations import percent
from grpo.algorithm.rollouts import Score
from grpo.config.former_defaults import with_former_defaults
from grpo.config.recipe import Recipe
from grpo.config.redaction import secrets_in
from grpo.config.user_code import CodeReader
from grpo.data.data_set import DataSet
from grpo.data.images.families import TAKING_IMAGES, family_of
from grpo.data.lengths import Examined
from grpo.data.settings import Data
from grpo.data.shapes import IMAGES
from grpo.data.splits import Splits, load_splits
from grpo.errors import BadInput
from grpo.planning.plan import Plan, prompt_limit
from grpo.rewards.code import RewardCode
from grpo.turns.code import EnvironmentCode

_SAMPLED_ROWS = 50
_OTHER_MEDIA = ("video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    workdir: Path
    model: SourceModel
    data: Splits
    rewards: RewardCode
    environment_code: EnvironmentCode
    is_rehearsal: bool = False
    """For `grpoflow check`, which fetches no weights, and tries the rewards."""

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "data.train": self.data.train.fingerprint,
            "data.eval": self.data.eval.fingerprint if self.data.eval else None,
            "rewards": self.rewards.fingerprint,
            "tools": self.environment_code.fingerprint,
        }

    @cached_property
    def shared_system_prompt(self) -> str | None:
        """If rows from all over the training data have the same."""
        firsts = [problem.messages[0] for problem in self.data.train.spread(_SAMPLED_ROWS)]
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
    examined: dict[str, Examined]
    """For `train`, and for `eval` if there is one."""
    first_prompt: str
    trials: list[Trial]
    failed_trials: list[str]
    tool_format: str | None = None
    """That of the chat template, if it knows tools."""
    uses_chat_template: bool = True
    stop_tokens: dict[int, str] = field(default_factory=dict)
    config_changes: dict[str, Any] = field(default_factory=dict)
    """Where the model's tensors contradict its config."""
    model_warnings: list[str] = field(default_factory=list)


def read_inputs(recipe: Recipe, workdir: Path, earlier: RunRecord | None, *, is_rehearsal: bool = False) -> Inputs:
    recipe = with_former_defaults(recipe, earlier.former_defaults) if earlier else recipe
    python_path = tuple(filter(None, recipe.cluster.variables.get("PYTHONPATH", "").split(os.pathsep)))
    reader = CodeReader(workdir, python_path, recipe.secrets, secrets_in(recipe.model_dump(), only_keys=True))
    rewards, environment_code = RewardCode.read(recipe.rewards, reader), EnvironmentCode.read(recipe, reader)
    commits = earlier.data_commits if earlier and earlier.recipe.data.revision == recipe.data.revision else {}
    name, revision = recipe.model.name, recipe.model.revision
    if earlier and (earlier.recipe.model.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.model.commit
    # The weights come last, so that a fault in the data shows before a long download.
    if own := _pinned_base(recipe, workdir):
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"name": own.name})})
    model = own or fetch_model(name, revision, weights=False, base=recipe.model.base)
    sees, has_environment = family_of(model.config_folder) is not None, recipe.played is not None
    data = load_splits(recipe.data, recipe.evaluate.prompts, commits, sees_images=sees, has_environment=has_environment)
    if recipe.agent and data.has_images:
        raise BadInput("An `agent` cannot show images to the model. Set `data.image_column: false` to do without.")
    if recipe.data.strict:
        _require_all_seen(recipe.data, data.train, sees=sees)
    model = model if is_rehearsal or own else with_weights(model)
    return Inputs(recipe, workdir, model, data, rewards, environment_code, is_rehearsal)


def _require_all_seen(settings: Data, train: DataSet, *, sees: bool) -> None:
    unseen = {*_OTHER_MEDIA, *IMAGES * (not sees)} & {name.lower() for name in train.columns}
    for problem in train.spread(_SAMPLED_ROWS) if unseen and settings.image_column is not False else ():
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
    limit, warnings = prompt_limit(inputs.recipe, survey.plan.architecture), [*survey.model_warnings]
    for split, examined in survey.examined.items():
        data = getattr(inputs.data, split)
        if examined.too_long:
            among = f" among the {examined.count:,} that were examined" if examined.count < len(data) else ""
            warnings.append(
                f"Skipping {len(examined.too_long):,} prompt(s) of more than {limit:,} tokens{among}, "
                f"the first in {data[examined.too_long[0]].origin}."
            )
    if left_out := inputs.data.left_out:
        warnings.append(
            f"{len(left_out):,} training row(s) are left out, as their prompts are in the evaluation set. "
            f"The first is {left_out[0].origin}."
        )
    if share := inputs.data.trained_on:
        warnings.append(f"{percent(share)} of the evaluation prompts are trained on, so they are no test on new ones.")
    if inputs.recipe.rollout.partial and inputs.recipe.tools and not inputs.recipe.environment:
        warnings.append(
            "With `rollout.partial`, an episode goes on after its engine has died, in a new process. "
            "Your tools must not rely on what an earlier call has left in theirs."
        )
    if inputs.recipe.data.image_column is None and not inputs.data.has_images and survey.plan.architecture.sees_images:
        warnings.append("No row has an image. If they stand in a column of another name, set `data.image_column`.")
    return warnings
