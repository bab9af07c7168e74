"""A recipe's tools and environment, with their code."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.errors import BadInput
from grpo.recipe import Recipe
from grpo.user_code import Definition, digest, read_definition


@dataclass(frozen=True)
class WorldCode:
    tools: tuple[Definition, ...] = ()
    environment: Definition | None = None

    @classmethod
    def read(cls, recipe: Recipe, workdir: Path) -> "WorldCode":
        game = recipe.environment
        tools = tuple(_definition("tool", name, {}, workdir) for name in recipe.tools)
        return cls(tools, _definition("environment", game.name, game.args, workdir) if game else None)

    @property
    def definitions(self) -> list[Definition]:
        return [*self.tools, *filter(None, [self.environment])]

    @property
    def fingerprint(self) -> str | None:
        return digest([(d.function, d.args, d.code) for d in self.definitions]) if self.definitions else None


def _definition(kind: str, name: str, args: dict[str, Any], workdir: Path) -> Definition:
    if found := read_definition(kind, name.rpartition(":")[2], name, args, workdir):
        return found
    what = "function" if kind == "tool" else "Class"
    raise BadInput(f"`{name}` is no {kind}. Write it as file.py:{what} or package.module:{what}.")
