"""An entry of `data.train` or `data.eval`, where those are lists."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from grpo.config.settings import Positive, Settings, Text
from grpo.rewards.settings import Reward
from grpo.turns.settings import Environment

MAX_SETS = 200
UNION_TAGS = ("<given>", "<none>", "<source>", "<sets>")
"""They appear in the place that pydantic reports for a fault, and are no keys of a recipe."""

_Played = Annotated[
    Annotated[Environment, Tag("<given>")] | Annotated[Literal[False], Tag("<none>")],
    Discriminator(lambda value: "<none>" if value is False else "<given>"),
]


def _usable_in_metrics(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError("a set's name has up to 64 letters, digits, dots, hyphens and underscores")
    return name


class EvalSet(Settings):
    name: Annotated[str, AfterValidator(_usable_in_metrics)]
    """Its name in metrics and samples."""
    source: Text
    """A file, a pattern, a folder or a Hub data set."""
    subset: Text | None = None
    """The configuration of a Hub data set or folder that has several."""
    split: Text | None = None
    """Its split. Unset: the usual one for training, or for evaluation."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    prompt_column: Text | None = None
    """In place of `data.prompt_column`."""
    answer_column: Text | None = None
    """In place of `data.answer_column`."""
    completion_column: Text | None = None
    """In place of `data.completion_column`."""
    image_column: Text | Literal[False] | None = None
    """In place of `data.image_column`."""
    template: Text | None = None
    """In place of `data.template`."""
    system_prompt: Text | Literal[False] | None = None
    """In place of `data.system_prompt`. `false` is none."""
    rewards: list[Reward] | None = None
    """In place of the recipe's `rewards`."""
    tools: Annotated[list[Text], Field(max_length=128)] | None = None
    """In place of the recipe's `tools`."""
    environment: _Played | None = None
    """In place of the recipe's `environment`. `false` is none."""


class TrainSet(EvalSet):
    weight: Positive = 1.0
    """Its share of the prompts is this over the sum of all sets' weights, whatever its size."""


# Without these tags, a fault in a list would also be reported as the list not being a text.
_ONE_OR_MANY = Discriminator(lambda value: "<sets>" if isinstance(value, list) else "<source>")
_Source = Annotated[Text, Tag("<source>")]
_SOME = Field(min_length=1, max_length=MAX_SETS)
TrainSources = Annotated[_Source | Annotated[list[TrainSet], _SOME, Tag("<sets>")], _ONE_OR_MANY]
EvalSources = Annotated[_Source | Annotated[list[EvalSet], _SOME, Tag("<sets>")], _ONE_OR_MANY]
