"""A recipe's training and evaluation data."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from grpo.data.data_set import DataSet, read_data_set
from grpo.data.images.families import TAKING_IMAGES
from grpo.data.mixture import Mixture
from grpo.data.problems import SetId, Split
from grpo.data.sets import ResolvedSet, resolve_sets
from grpo.data.settings import Data
from grpo.data.shapes import Shape
from grpo.data.sources import Source, as_saved, locate
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput, suggestion


@dataclass(frozen=True)
class Splits:
    train: Mixture
    eval: Mixture
    commits: dict[str, str]
    """The commit of each source that is on the Hub."""
    left_out: Mixture
    """The rows removed from training because their prompts are in an evaluation set."""

    @property
    def has_images(self) -> bool:
        return self.train.has_images or self.eval.has_images

    @property
    def trained_on(self) -> float:
        """The share of the evaluation prompts that also stand in a training set."""
        return float(np.isin(self.eval.prompt_hashes, self.train.prompt_hashes).mean()) if self.eval else 0.0


def load_splits(
    settings: Data,
    most_evaluated: int | None = None,
    pinned: Mapping[str, str] | None = None,
    *,
    sets: Sequence[ResolvedSet] | None = None,
    sees_images: bool = False,
    has_agent: bool = False,
    with_replies: Collection[Split] = (),
) -> Splits:
    """`pinned` is an earlier call's `commits`. In the splits `with_replies`, each row must have one to train on."""
    sets = resolve_sets(settings) if sets is None else sets
    for key in ["image_column"] * any(one.reading["image_column"] for one in sets) + ["processor_args"] * bool(
        settings.processor_args
    ):
        if not sees_images:
            raise BadInput(f"`data.{key}` is set, and the model takes no images here. {TAKING_IMAGES}")
    revisions = {one.source: one.revision for one in sets if one.source and one.revision} | dict(pinned or {})
    found: dict[SetId, DataSet] = {}
    for one in sets:
        if one.source is None:
            assert settings.holdout
            whole = SetId("train", one.id.name)
            found[whole], held_out = _hold_out(found[whole], settings.holdout)
            found[one.id] = replace(held_out, id=one.id)
            continue
        source = _source(one.source, one.id.split, one.subset, one.split, revisions.get(one.source))
        revisions |= {one.source: source.commit} if source.commit else {}
        reading: dict[str, Any] = one.reading if sees_images else {**one.reading, "image_column": False}
        shape = Shape(
            **reading,
            is_for_environment=has_agent or one.environment is not None,
            is_strict=settings.strict,
            has_replies=one.id.split in with_replies,
        )
        found[one.id] = replace(
            read_data_set((as_saved(source) if settings.strict else source).files, shape), id=one.id
        )
    train, evaluated = ([data for data in found.values() if data.id.split == split] for split in ("train", "eval"))
    train, left_out = _without_evaluated(train, Mixture((*evaluated,)), settings.exclude_eval)
    if most_evaluated:
        evaluated = [
            one.only(np.sort(np.argsort(one.prompt_hashes, kind="stable")[:most_evaluated])) for one in evaluated
        ]
    return Splits(Mixture((*train,)), Mixture((*evaluated,)), revisions, Mixture((*left_out,)))


def _without_evaluated(
    train: list[DataSet], evaluated: Mixture, exclude: bool | None
) -> tuple[list[DataSet], list[DataSet]]:
    """The rows that stay, and those that are left out."""
    kept, left_out, hashes = [], [], evaluated.prompt_hashes
    for data in train:
        is_shared = np.isin(data.prompt_hashes, hashes[:0] if exclude is False else hashes)
        if is_shared.all() and exclude:
            where = f" in the set `{data.id.name}`" if data.id.name else ""
            raise BadInput(
                f"`data.exclude_eval` leaves nothing to train on{where}, as every prompt is also in `data.eval`."
            )
        is_cut = is_shared.any() and not is_shared.all()
        kept.append(data.only(~is_shared) if is_cut else data)
        left_out += [data.only(is_shared)] if is_cut else []
    return kept, left_out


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
