"""A run's checkpoints: commit, verification and retention. What is inside them is `checkpoints.saving`'s business."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from checkpoints.base_model import SourceModel
from checkpoints.files import FileRecord, put_in_place, remove_folder, verify_files, whole_file, writing_to
from checkpoints.migration import StoredRecipe, migrated
from checkpoints.versions import FORMAT
from grpo.algorithm.evaluations import Evaluation
from grpo.algorithm.rollouts import GroupId
from grpo.config.recipe import ComputeDtype
from grpo.config.redaction import redacted
from grpo.errors import Damaged

MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
"""The lines of the earlier steps, from which the run's own file can be restored."""
_SEAL = "manifest.sha256"


class Sample(BaseModel):
    prompt_ids: list[int]
    ids: list[int]
    logprobs: list[float]
    """The trainer's, with the checkpoint's weights."""


class Witness(BaseModel):
    """What the trainer says of the weights that it computes with. A publication of them is held to it."""

    kept_in_float32: list[str] = []
    """The tensors that the passes have in fp32, although they compute in bfloat16."""
    checksums: dict[str, int] = {}
    samples: list[Sample] = []


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    metrics: dict[str, Any]
    evaluations: dict[int, float]
    """The evaluation reward by step, up to this one."""
    history: list[Evaluation] = []
    """The same evaluations, with all that is known of them."""
    evaluation_series: list[str] = []
    changed: list[str] = []
    """The settings that earlier steps had other values of."""
    out_of_turn: list[GroupId] = []
    """With partial rollouts: the trained groups whose ids are of later steps, and the untrained of earlier ones."""
    versions: dict[str, str]
    model: SourceModel
    teacher: SourceModel | None = None
    recipe: StoredRecipe
    fingerprints: dict[str, str | None] = {}
    system_prompt: str | None = None
    """The one that the data's rows have in common."""
    uses_chat_template: bool = True
    stop_ids: list[int] = []
    dtype: ComputeDtype | None = None
    """What the passes computed in."""
    witness: Witness = Witness()
    source_dtypes: dict[str, str] = {}
    """Every tensor in the base model's files, trained or not."""
    files: dict[str, FileRecord] = {}


def is_checkpoint(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, _SEAL)) or (folder / "base").is_dir()


def read_manifest(folder: Path) -> Manifest:
    for name in (MANIFEST, _SEAL):
        if not (folder / name).is_file():
            raise Damaged(f"{folder} is damaged: {name} is missing.")
    content = (folder / MANIFEST).read_bytes()
    if _seal(content) not in (folder / _SEAL).read_bytes().splitlines(keepends=True):
        raise Damaged(f"{folder} is damaged: {MANIFEST} does not match {_SEAL}.")
    manifest = Manifest.model_validate(migrated(json.loads(content), folder))
    if manifest.format == 1:
        manifest.uses_chat_template = manifest.recipe.data.chat_template
    return manifest


def verify_checkpoint(folder: Path, *, hashes: bool = True) -> Manifest:
    """Without `hashes`, it finds only files that are missing or have another size."""
    manifest = read_manifest(folder)
    verify_files(folder, manifest.files, hashes=hashes)
    return manifest


def verify_share(folder: Path, rank: int, ranks: int) -> None:
    """Hashes one trainer's files: those that it wrote and reads back, if there are as many trainers as then."""
    files = read_manifest(folder).files
    writers = {name: int(found[1]) if (found := re.search(r"__(\d+)_\d+\.distcp$", name)) else 0 for name in files}
    verify_files(folder, {name: record for name, record in files.items() if writers[name] % ranks == rank})


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        return sorted(int(folder.name[5:]) for folder in self.folder.glob(f"step-{'[0-9]' * 6}"))

    def commit(self, scratch: Path, manifest: Manifest) -> None:
        content = manifest.model_dump_json(indent=1).encode()
        with writing_to(self.path(manifest.step)):
            (scratch / MANIFEST).write_bytes(content)
            (scratch / _SEAL).write_bytes(_seal(content))
            put_in_place(scratch, self.path(manifest.step))

    def amend(self, manifest: Manifest) -> None:
        """Replaces a checkpoint's manifest. Its seal names both meanwhile, so that a kill leaves it whole."""
        folder, content = self.path(manifest.step), manifest.model_dump_json(indent=1).encode()
        if (earlier := (folder / MANIFEST).read_bytes()) != content:
            for name, written in (_SEAL, _seal(earlier) + _seal(content)), (MANIFEST, content), (_SEAL, _seal(content)):
                with whole_file(folder / name) as scratch:
                    scratch.write_bytes(written)

    def protect_secrets(self) -> None:
        """A manifest of format 1 holds the whole recipe, and cannot be changed."""
        for file in (self.path(step) / MANIFEST for step in self.steps()):
            with suppress(OSError, ValueError, KeyError):  # Damage shows when the checkpoint is used.
                if (recipe := json.loads(file.read_bytes())["recipe"]) != redacted(recipe):
                    file.chmod(0o600)

    def keep_only(self, steps: set[int]) -> None:
        for step in set(self.steps()) - steps:
            with writing_to(self.folder):
                remove_folder(self.path(step))

    def whole(
        self,
        choose: Callable[[list[int]], int | None],
        on_damage: Callable[[Path, Damaged], None],
        verify: Callable[[Path], object] = verify_checkpoint,
    ) -> int | None:
        """The step that `choose` picks among the checkpoints, after those that it picked and were damaged."""
        candidates = self.steps()
        while candidates and (step := choose(candidates)) is not None:
            try:
                verify(self.path(step))
            except Damaged as damage:
                on_damage(self.path(step), damage)
                candidates.remove(step)
            else:
                return step
        return None


def _seal(content: bytes) -> bytes:
    """In the form that `sha256sum --check` reads."""
    return f"{hashlib.sha256(content).hexdigest()}  {MANIFEST}\n".encode()
