"""What the sections of a recipe have in common. Their attribute docstrings are the reference in docs/recipe.md."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
TopP = Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def first_changed(self, *keys: str) -> str:
        """The first of those settings that is not at its default, or nothing."""
        return next((key for key in keys if getattr(self, key) != type(self).model_fields[key].default), "")


def refuse_clashes(clashes: Mapping[str, object]) -> None:
    """Raises the first message whose condition holds."""
    for message, found in clashes.items():
        if found:
            raise ValueError(message)
