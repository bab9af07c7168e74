"""A nightly suite: recipes that must go on working, and the gates that say whether they do."""

import os
import re
import shlex
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from grpo.config.gates import NightlyGate
from grpo.config.recipe import BlockName, Recipe
from grpo.config.recipe_files import absolute, load_recipe, read_yaml
from grpo.config.recipe_messages import explain
from grpo.config.settings import Positive, Settings, Text, refuse_clashes
from grpo.errors import BadInput

BUILT_IN = Path(__file__).parent / "suites"
MAX_EXTENDS = 5

_QUEUE_SECONDS = 4 * 3600.0


class Case(Settings):
    name: Text
    recipe: Text
    overrides: list[str] = []
    gates: list[NightlyGate] = []
    minutes: Positive = 240
    same_weights: bool = False
    since: Annotated[date, Field(strict=False)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_empty_keys(cls, given: Any) -> Any:
        """A list whose every line is commented out reads as null."""
        is_empty = {key for key in ("gates", "overrides") if isinstance(given, dict) and given.get(key, 0) is None}
        return {key: value for key, value in given.items() if key not in is_empty} if is_empty else given

    @model_validator(mode="after")
    def _leaves_to_the_suite_what_is_its_own(self) -> Self:
        keys = {override.partition("=")[0] for override in self.overrides}
        clashes = {
            "`name` takes up to 64 letters, digits, dots, `-` and `_`": not re.fullmatch(r"\w[\w.-]{0,63}", self.name),
            "`overrides` cannot set `output`, as each night has a fresh folder": "output" in keys,
            "the time limit is `minutes`, and no override": "recovery.timeouts.run" in keys,
        }
        refuse_clashes(clashes)
        return self


class Suite(Settings):
    cases: Annotated[list[Case], Field(min_length=1, max_length=500)]
    output: Text
    notify: BlockName | None = None

    @model_validator(mode="after")
    def _each_case_has_its_own_folder(self) -> Self:
        names = [case.name.lower() for case in self.cases]
        refuse_clashes({f"two cases are called {name}": names.count(name) > 1 for name in names})
        return self


class SuiteFile:
    def __init__(self, name: str, workdir: Path) -> None:
        self.path = _find(name, workdir)
        self.name = self.path.stem
        self._folders: list[Path] = []
        """For each case, the folder that its paths are relative to."""
        home = workdir if self.path.parent == BUILT_IN else self.path.parent
        self.command = f"cd {shlex.quote(str(home))} && grpoflow nightly " + shlex.quote(
            self.name if self.path.parent == BUILT_IN else f"./{self.path.name}"
        )
        tree = {"output": str(home / "nightly" / self.name)} | self._read(self.path, 0)
        try:
            self.suite = Suite.model_validate(tree)
        except ValidationError as error:
            raise BadInput(f"{name}: {explain(error, Suite)}") from None

    def recipe_of(self, case: Case, output: Path) -> Recipe:
        workdir = self._folders[self.suite.cases.index(case)]
        own = [f"output={output}", f"recovery.timeouts.run={case.minutes * 60}", "checkpoint.drop_after_publish=false"]
        # The recipe may be a production one, so do not publish or notify unless the case asks for it.
        recipe = load_recipe(case.recipe, ["publish.to=null", "notify=null", *case.overrides, *own], workdir=workdir)
        if recipe.cluster.kind != "slurm" or recipe.cluster.wait_seconds is not None:
            return recipe
        # Limit the wait in Slurm's queue, or the suite might have no result by morning.
        return recipe.model_copy(update={"cluster": recipe.cluster.model_copy(update={"wait_seconds": _QUEUE_SECONDS})})

    def _read(self, file: Path, depth: int) -> dict[str, Any]:
        tree, inherited = read_yaml(file), {}
        if not isinstance(tree, dict) or not isinstance(tree.setdefault("cases", []), list):
            raise BadInput(f"{file} must hold a list `cases:`, each with a `name` and a `recipe`.")
        if (parent := tree.pop("extends", None)) is not None:
            if not isinstance(parent, str) or depth == MAX_EXTENDS:
                raise BadInput(f"{file}: `extends` takes one suite, and goes at most {MAX_EXTENDS} deep.")
            inherited = self._read(_find(parent, file.parent), depth + 1)
        if isinstance(tree.get("output"), str):
            tree["output"] = absolute(tree["output"], file.parent)
        self._folders += [file.parent] * len(tree["cases"])
        return {"notify": inherited.get("notify")} | tree | {"cases": inherited.get("cases", []) + tree["cases"]}


def _find(name: str, folder: Path) -> Path:
    built_in = {file.stem: file for file in sorted(BUILT_IN.glob("*.yaml"))}
    file = Path(absolute(name, folder))
    if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return file
    if name not in built_in:
        raise BadInput(f"There is no suite file {file}, and the built-in suites are {', '.join(built_in)}.")
    return built_in[name]
