"""A recipe's tools and environment, or its agent, with their code."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from grpo.config.recipe import Recipe
from grpo.config.user_code import CodeReader, Definition, digest
from grpo.data.problems import SetId
from grpo.errors import BadInput


@dataclass(frozen=True)
class EnvironmentCode:
    tools: tuple[Definition, ...] = ()
    environment: Definition | None = None
    is_agent: bool = False
    """Whether `environment` is an agent, which is an environment that writes its own prompts."""

    @property
    def definitions(self) -> list[Definition]:
        return [*self.tools, *filter(None, [self.environment])]

    @cached_property
    def fingerprint(self) -> str | None:
        return digest([definition.identity for definition in self.definitions]) if self.definitions else None

    def changed(self, change: Callable[[Definition], Definition]) -> "EnvironmentCode":
        return replace(
            self, tools=tuple(map(change, self.tools)), environment=self.environment and change(self.environment)
        )


@dataclass(frozen=True)
class TurnCode:
    """That of each data set."""

    sets: dict[SetId, EnvironmentCode] = field(default_factory=dict)

    @classmethod
    def read(cls, recipe: Recipe, reader: CodeReader) -> "TurnCode":
        sets, kind = {}, "agent" if recipe.agent else "environment"
        for one in recipe.sets:
            tools, game = (
                tuple(_definition("tool", name, {}, reader) for name in one.tools),
                recipe.agent or one.environment,
            )
            sets[one.id] = EnvironmentCode(
                tools, _definition(kind, game.name, game.args, reader) if game else None, bool(recipe.agent)
            )
        return cls(sets)

    def of(self, data_set: SetId) -> EnvironmentCode:
        return self.sets.get(data_set, EnvironmentCode())

    @property
    def definitions(self) -> list[Definition]:
        return [definition for code in self.sets.values() for definition in code.definitions]

    @cached_property
    def fingerprint(self) -> str | None:
        each = [code.fingerprint for code in self.sets.values()]
        return each[0] if len(set(each)) == 1 else digest(each)

    def changed(self, change: Callable[[Definition], Definition]) -> "TurnCode":
        return TurnCode({data_set: code.changed(change) for data_set, code in self.sets.items()})

    def without_imports(self) -> "TurnCode":
        return self.changed(lambda definition: replace(definition, imports={}))


def _definition(kind: str, name: str, args: dict[str, Any], reader: CodeReader) -> Definition:
    if (kind, name) == ("tool", "python"):
        return Definition(name, "grpo.turns.built_in", name, {})
    if found := reader.read(kind, name.rpartition(":")[2], name, args):
        return found
    what = "Class" if kind == "environment" else "function"
    raise BadInput(f"`{name}` is no {kind}. Write it as file.py:{what} or package.module:{what}.")
