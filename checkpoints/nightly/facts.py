"""What a case ran on and with, and how that differs from another night."""

import hashlib
import subprocess
from pathlib import Path
from typing import Any

from checkpoints.run_folder import RunFolder
from checkpoints.versions import library_versions
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import leaves
from grpo.config.redaction import redacted

Facts = dict[str, dict[str, str]]


def facts_of(run: RunFolder, recipe: Recipe | None, suite_file: Path) -> Facts:
    commits = {"grpoflow": _commit(Path(__file__)), "suite": _commit(suite_file)}
    facts = {"commit": {name: commit for name, commit in commits.items() if commit}, "library": library_versions()}
    if recipe:
        tree = recipe.model_dump(exclude={"output"})
        given, shown = (_flat(settings) for settings in (tree, redacted(tree)))
        facts["recipe"] = {key: str(value) if value == shown[key] else _digest(value) for key, value in given.items()}
    if record := run.read_record():
        contents = record.fingerprints | {"model": record.model.fingerprint}
        facts["content"] = {name: value[:12] for name, value in contents.items() if value}
        facts |= {"hardware": {"of the workers": record.hardware}} if record.hardware else {}
    return facts


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(leaves(settings | {"rewards": {str(at): reward for at, reward in enumerate(settings["rewards"], 1)}}))


def changes(old: Facts, new: Facts) -> list[str]:
    """A kind that one night did not get far enough to know is left out."""
    return [
        f"{kind} {key}: {old[kind].get(key, 'none')} -> {now.get(key, 'none')}"
        for kind, now in new.items()
        if kind in old
        for key in old[kind] | now
        if old[kind].get(key) != now.get(key)
    ]


def weights_hash(run: RunFolder) -> str:
    """Of the last checkpoint's fp32 values, however they are spread over files."""
    import torch

    from checkpoints.tensor_files import DcpFolder

    weights, digest = DcpFolder(run.checkpoints.path(max(run.checkpoints.steps())) / "weights"), hashlib.sha256()
    for name, like in sorted(weights.described.items()):
        weights.read_into({name: (tensor := torch.empty(like.shape))})
        digest.update(name.encode())
        digest.update(tensor.numpy().data)
    return digest.hexdigest()


def _commit(path: Path) -> str | None:
    """Only if git tracks it: an installed package may well lie inside someone's checkout."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=path.parent, capture_output=True, text=True, timeout=60).stdout

    try:
        if not git("ls-files", "--", str(path)):
            return None
        edits = git("diff", "--no-ext-diff", "--raw", "--patch", "HEAD")
        return git("rev-parse", "--short=12", "HEAD").strip() + (f" with edits {_digest(edits)}" if edits else "")
    except (OSError, UnicodeDecodeError, subprocess.TimeoutExpired):
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:8]
