"""A recipe's training and evaluation data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from grpo.data.data_set import DataSet, read_data_set
from grpo.data.settings import Data
from grpo.data.shapes import Shape
from grpo.data.sources import Source, locate
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput, suggestion


@dataclass(frozen=True)
class Splits:
    train: DataSet
    eval: DataSet | None
    commits: dict[str, str]
    """Of the sources that are on the Hub."""

    def leaked(self) -> list[int]:
        """The indices of the evaluation prompts that also stand in the training set."""
        if self.eval is None:
            return []
        shared = self.train.prompt_hashes[np.isin(self.train.prompt_hashes, self.eval.prompt_hashes)]
        return np.flatnonzero(np.isin(self.eval.prompt_hashes, shared)).tolist()


def load_splits(settings: Data, most_evaluated: int | None = None, pinned: Mapping[str, str] | None = None) -> Splits:
    """`pinned` is the `commits` of an earlier call."""
    revisions = ({settings.train: settings.revision} if settings.revision else {}) | dict(pinned or {})
    wanted = {"train": (settings.train, settings.train_split)}
    if settings.eval or settings.eval_split:
        wanted["eval"] = (settings.eval or settings.train, settings.eval_split)
    sources = {}
    for role, (name, split) in wanted.items():
        sources[role] = _source(name, role, settings.subset, split, revisions.get(name))
        if commit := sources[role].commit:
            revisions[name] = commit
    if settings.subset and not any(source.has_splits for source in sources.values()):
        raise BadInput(f"`data.subset` is for a folder or a Hub data set, and {settings.train} names files.")
    shape = Shape(settings.prompt_column, settings.answer_column, settings.template, settings.system_prompt)
    train = read_data_set(sources["train"].files, shape)
    held_out = read_data_set(sources["eval"].files, shape) if "eval" in sources else None
    if settings.holdout:
        train, held_out = _hold_out(train, settings.holdout)
    if held_out and most_evaluated:
        held_out = held_out.only(np.sort(np.argsort(held_out.prompt_hashes, kind="stable")[:most_evaluated]))
    return Splits(train, held_out, revisions)


def _source(name: str, role: str, subset: str | None, split: str | None, revision: str | None) -> Source:
    if not name.startswith("builtin:") or split:
        return locate(name, role, subset, split, revision)
    if name not in TOY_DATA:
        raise BadInput(f"There is no data set {name}.{suggestion(name, TOY_DATA)}")
    return Source({name: Path()})


def _hold_out(data: DataSet, share: float) -> tuple[DataSet, DataSet]:
    """By the prompts' hashes, so that copies of a prompt stay together, and every seed holds out the same."""
    count = math.ceil(round(share * len(data), 6))
    is_held = data.prompt_hashes <= np.sort(data.prompt_hashes)[max(count, 1) - 1]
    if is_held.all():
        raise BadInput(f"`data.holdout` leaves none of the {len(data)} row(s) to train on.")
    return data.only(~is_held), data.only(is_held)
