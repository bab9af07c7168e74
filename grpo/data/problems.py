"""A problem: what the model is asked, and what the rewards get to see."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

Row = dict[str, Any]
Messages = list[dict[str, Any]]
Split = Literal["train", "eval"]


class SetId(NamedTuple):
    split: Split
    name: str | None
    """None if the recipe has a single source for that split."""


TRAIN = SetId("train", None)


class TypedNumber(float):
    """A number that Python would write in another way than its file does, such as 1.50."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Problem:
    origin: str
    """File and row, for error messages."""
    prompt: str | Messages
    answer: Any = None
    """The reference answer: text. With `data.strict: false`, a list or an object stays as it is."""
    columns: Row = field(default_factory=dict)
    """The row as it stands in the file."""
    system_prompt: str | None = None
    answer_column: str | None = None
    """`data.answer_column`. If it is set, the answer overrides the columns `answer` and `ground_truth`."""
    images: tuple[bytes, ...] = ()
    """The content of each file."""
    absent: tuple[str, ...] = ()
    """The columns that only other rows have."""
    set: SetId = TRAIN
    demonstration: tuple[dict[str, Any], ...] = ()
    """For `sft`: the messages that follow the prompt."""
    is_conversation: bool = False
    """For `sft`: whether the assistant's turns within the prompt are trained on too."""

    @property
    def messages(self) -> Messages:
        own = [{"role": "user", "content": self.prompt}] if isinstance(self.prompt, str) else self.prompt
        if self.system_prompt is None or own[0]["role"] == "system":
            return own
        return [{"role": "system", "content": self.system_prompt}, *own]

    @property
    def row(self) -> Row:
        """The columns, with the prompt and the answer under these names."""
        return self.columns | ({} if self.answer is None else {"answer": self.answer}) | {"prompt": self.prompt}

    def followed_by(self, observation: str) -> "Problem":
        if not observation:
            return self
        if isinstance(self.prompt, str):
            return replace(self, prompt=f"{self.prompt}\n\n{observation}")
        *earlier, last = self.prompt
        if last["role"] != "user":
            return replace(self, prompt=[*self.prompt, {"role": "user", "content": observation}])
        return replace(self, prompt=[*earlier, last | {"content": f"{last['content']}\n\n{observation}"}])

    @property
    def text(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        return "\n".join(f"{m['role']}: {m['content'] or m.get('tool_calls') or ''}" for m in self.prompt)
