"""Everything that a recipe points to, read once when a run opens."""

from dataclasses import dataclass
from pathlib import Path

from checkpoints.base_model import SourceModel, fetch_model
from checkpoints.run_folder import RunRecord
from grpo.data.lengths import Examined
from grpo.data.shapes import IMAGES
from grpo.data.splits import Splits, load_splits
from grpo.images.families import TAKING_IMAGES, family_of
from grpo.plan import Plan, prompt_limit
from grpo.recipe import Recipe
from grpo.rewards.code import RewardCode
from grpo.rollouts import Score
from grpo.turns.code import WorldCode


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    workdir: Path
    model: SourceModel
    data: Splits
    rewards: RewardCode
    world: WorldCode
    is_rehearsal: bool = False
    """For `grpoflow check`, which fetches no weights, and tries the rewards."""

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "data.train": self.data.train.fingerprint,
            "data.eval": self.data.eval.fingerprint if self.data.eval else None,
            "rewards": self.rewards.fingerprint,
            "tools": self.world.fingerprint,
        }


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


def read_inputs(recipe: Recipe, workdir: Path, earlier: RunRecord | None, *, is_rehearsal: bool = False) -> Inputs:
    rewards, world = RewardCode.read(recipe.rewards, workdir), WorldCode.read(recipe, workdir)
    pinned = earlier.data_commits if earlier and earlier.recipe.data.revision == recipe.data.revision else {}
    name, revision = recipe.model.name, recipe.model.revision
    if earlier and (earlier.recipe.model.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.model.commit
    # The weights come last, so that a fault in the data shows before a long download.
    model = fetch_model(name, revision, weights=False)
    sees, plays = family_of(model.folder) is not None, recipe.environment is not None
    data = load_splits(recipe.data, recipe.evaluate.prompts, pinned, sees=sees, plays=plays)
    model = model if is_rehearsal or not model.commit else fetch_model(name, model.commit)
    return Inputs(recipe, workdir, model, data, rewards, world, is_rehearsal)


def data_warnings(inputs: Inputs, survey: Survey) -> list[str]:
    limit, warnings = prompt_limit(inputs.recipe, survey.plan.architecture), []
    for split, examined in survey.examined.items():
        data = getattr(inputs.data, split)
        if examined.too_long:
            among = f" among the {examined.count:,} that were examined" if examined.count < len(data) else ""
            warnings.append(
                f"Skipping {len(examined.too_long):,} prompt(s) of more than {limit:,} tokens{among}, "
                f"the first in {data[examined.too_long[0]].origin}."
            )
    if inputs.data.eval and (leaked := inputs.data.leaked()):
        warnings.append(
            f"{len(leaked):,} of the {len(inputs.data.eval):,} evaluation prompts also stand in the training set, "
            f"the first in {inputs.data.eval[leaked[0]].origin}."
        )
    if inputs.recipe.data.image_column is None and not inputs.data.has_images:
        if survey.plan.architecture.sees_images:
            warnings.append("No row has an image. If they stand in a column of another name, set `data.image_column`.")
        elif unused := [key for key in IMAGES if inputs.data.train[0].columns.get(key)]:
            warnings.append(f"The model never sees the column `{unused[0]}`. {TAKING_IMAGES}")
    return warnings
