"""The code of `algorithm.advantage` and `algorithm.loss`. Only the trainers and the probe run it."""

from dataclasses import dataclass

from grpo.algorithm.settings import Algorithm
from grpo.config.user_code import CodeReader, Definition, digest
from grpo.errors import BadInput


@dataclass(frozen=True)
class MethodCode:
    advantage: Definition | None = None
    loss: Definition | None = None

    @classmethod
    def read(cls, algorithm: Algorithm, reader: CodeReader) -> "MethodCode":
        return cls(_definition("advantage", algorithm.advantage, reader), _definition("loss", algorithm.loss, reader))

    @property
    def definitions(self) -> list[Definition]:
        return [definition for definition in (self.advantage, self.loss) if definition]

    @property
    def fingerprint(self) -> str | None:
        return digest([(one.label, one.identity) for one in self.definitions]) if self.definitions else None


def _definition(key: str, name: str | None, reader: CodeReader) -> Definition | None:
    if name is None:
        return None
    if found := reader.read(key, key, name, {}):
        return found
    raise BadInput(f"`algorithm.{key}` is `{name}`. Write it as file.py:function or package.module:function.")
