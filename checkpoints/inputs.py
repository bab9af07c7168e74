"""Everything that a recipe points to, read once when a run opens."""

from dataclasses import dataclass
from pathlib import Path

from checkpoints.base_model import SourceModel, fetch_model
from checkpoints.run_folder import RunRecord
from grpo.plan import Plan
from grpo.problems import DataSet, load_data
from grpo.recipe import Recipe
from grpo.rewards.code import RewardCode


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    workdir: Path
    model: SourceModel
    train: DataSet
    eval: DataSet | None
    rewards: RewardCode

    @property
    def fingerprints(self) -> dict[str, str | None]:
        return {
            "data.train": self.train.fingerprint,
            "data.eval": self.eval.fingerprint if self.eval else None,
            "rewards": self.rewards.fingerprint,
        }


@dataclass(frozen=True)
class Survey:
    """What only the libraries can tell about the inputs."""

    plan: Plan
    too_long: dict[str, list[int]]
    """The indices of the prompts to skip, for `train` and `eval`."""
    first_prompt: str


def read_inputs(recipe: Recipe, workdir: Path, earlier: RunRecord | None, *, weights: bool = True) -> Inputs:
    rewards = RewardCode.read(recipe.rewards)
    train = load_data(recipe.data.train)
    held_out = load_data(recipe.data.eval) if recipe.data.eval else None
    name, revision = recipe.model.name, recipe.model.revision
    if earlier and (earlier.recipe.model.name, earlier.recipe.model.revision) == (name, revision):
        revision = earlier.model.commit
    return Inputs(recipe, workdir, fetch_model(name, revision, weights=weights), train, held_out, rewards)
