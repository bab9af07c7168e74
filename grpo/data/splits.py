"""A recipe's training and evaluation data."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from grpo.data.data_set import DataSet, read_data_set
from grpo.data.images.families import TAKING_IMAGES
from grpo.data.settings import Data
from grpo.data.shapes import Shape
from grpo.data.sources import Source, as_saved, locate
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput, suggestion


@dataclass(frozen=True)
class Splits:
    train: DataSet
    eval: DataSet | None
    commits: dict[str, str]
    """The commit of each source that is on the Hub."""
    left_out: DataSet | None = None
    """The rows removed from training because their prompts are in the evaluation set."""

    @property
    def has_images(self) -> bool:
        return self.train.has_images or bool(self.eval and self.eval.has_images)

    @property
    def trained_on(self) -> float:
        """The share of the evaluation prompts that also stand in the training set."""
        return float(np.isin(self.eval.prompt_hashes, self.train.prompt_hashes).mean()) if self.eval else 0.0


def load_splits(
    settings: Data,
    most_evaluated: int | None = None,
    pinned: Mapping[str, str] | None = None,
    *,
    sees_images: bool = False,
    has_environment: bool = False,
) -> Splits:
    """`pinned` is an earlier call's `commits`."""
    for key in ("image_column", "processor_args"):
        if getattr(settings, key) and not sees_images:
            raise BadInput(f"`data.{key}` is set, and the model takes no images here. {TAKING_IMAGES}")
    revisions = ({settings.train: settings.revision} if settings.revision else {}) | dict(pinned or {})
    wanted = {"train": (settings.train, settings.subset, settings.train_split)}
    if settings.eval or settings.eval_split:
        name = settings.eval or settings.train
        inherited = settings.subset if name == settings.train else None
        wanted["eval"] = (name, settings.eval_subset or inherited, settings.eval_split)
    sources = {}
    for role, (name, subset, split) in wanted.items():
        sources[role] = _source(name, role, subset, split, revisions.get(name))
        sources[role] = as_saved(sources[role]) if settings.strict else sources[role]
        if commit := sources[role].commit:
            revisions[name] = commit
    images = settings.image_column if sees_images else False
    shape = Shape(
        settings.prompt_column,
        settings.answer_column,
        settings.template,
        settings.system_prompt,
        images,
        has_environment,
        settings.strict,
    )
    train = read_data_set(sources["train"].files, shape)
    held_out = read_data_set(sources["eval"].files, shape) if "eval" in sources else None
    if settings.holdout:
        train, held_out = _hold_out(train, settings.holdout)
    left_out = None
    if held_out and settings.exclude_eval is not False:
        is_shared = np.isin(train.prompt_hashes, held_out.prompt_hashes)
        if is_shared.all() and settings.exclude_eval:
            raise BadInput("`data.exclude_eval` leaves nothing to train on, as every prompt is also in `data.eval`.")
        if is_shared.any() and not is_shared.all():
            train, left_out = train.only(~is_shared), train.only(is_shared)
    if held_out and most_evaluated:
        held_out = held_out.only(np.sort(np.argsort(held_out.prompt_hashes, kind="stable")[:most_evaluated]))
    return Splits(train, held_out, revisions, left_out)


def _source(name: str, role: str, subset: str | None, split: str | None, revision: str | None) -> Source:
    if not name.startswith("builtin:") or split or subset:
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
    # Settings that shape the prompts change their hashes, and a resumed run must notice if that moves the cut.
    cut = hashlib.sha256(data.fingerprint.encode() + is_held.tobytes()).hexdigest()
    return data.only(~is_held), replace(data.only(is_held), fingerprint=cut)
