"""A recipe's tools and environment, or its agent, with their code."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from grpo.config.recipe import Recipe
from grpo.config.user_code import CodeReader, Definition, digest
from grpo.errors import BadInput


@dataclass(frozen=True)
class EnvironmentCode:
    tools: tuple[Definition, ...] = ()
    environment: Definition | None = None
    is_agent: bool = False
    """Whether `environment` is an agent, which is an environment that writes its own prompts."""

    @classmethod
    def read(cls, recipe: Recipe, reader: CodeReader) -> "EnvironmentCode":
        game, kind = recipe.played, "agent" if recipe.agent else "environment"
        tools = tuple(_definition("tool", name, {}, reader) for name in recipe.tools)
        return cls(tools, _definition(kind, game.name, game.args, reader) if game else None, bool(recipe.agent))

    @property
    def definitions(self) -> list[Definition]:
        return [*self.tools, *filter(None, [self.environment])]

    @cached_property
    def fingerprint(self) -> str | None:
        return digest([definition.identity for definition in self.definitions]) if self.definitions else None

    def without_imports(self) -> "EnvironmentCode":
        tools, game = tuple(replace(tool, imports={}) for tool in self.tools), self.environment
        return replace(self, tools=tools, environment=game and replace(game, imports={}))


def _definition(kind: str, name: str, args: dict[str, Any], reader: CodeReader) -> Definition:
    if (kind, name) == ("tool", "python"):
        return Definition(name, "grpo.turns.built_in", name, {})
    if found := reader.read(kind, name.rpartition(":")[2], name, args):
        return found
    what = "Class" if kind == "environment" else "function"
    raise BadInput(f"`{name}` is no {kind}. Write it as file.py:{what} or package.module:{what}.")
