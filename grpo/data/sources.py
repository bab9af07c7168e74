"""From what a recipe names to files on this machine: a file, a pattern, a folder, or a data set on the Hub."""

import glob
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from grpo.data.files import FORMATS, format_of
from grpo.errors import BadInput, some_of

HUB = "hf://datasets/"
_USUAL_SPLITS = {
    "train": ("train", "training"),
    "eval": ("test", "testing", "validation", "valid", "val", "dev", "eval", "evaluation"),
}
_README, _STATE = "README.md", "state.json"
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json")

# Gives the files that match any of the patterns, by their names within the data set.
Fetch = Callable[[Sequence[str]], dict[str, Path]]


@dataclass(frozen=True)
class Source:
    files: dict[str, Path]
    """Keyed by the names shown in error messages."""
    commit: str | None = None
    has_splits: bool = False


def is_hub_name(name: str, folder: Path) -> bool:
    is_local = os.path.exists(folder / name.partition("/")[0])  # noqa: PTH110 (Path's raises on a long name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not format_of(name) and not is_local


def locate(name: str, role: str, subset: str | None, split: str | None, revision: str | None) -> Source:
    """`role` is `train` or `eval`."""
    if name.startswith("hf://"):
        source = _on_hub(name, role, subset, split, revision)
    elif os.path.isdir(name):  # noqa: PTH112
        files = _split_files(name, lambda patterns: _matching(Path(name), patterns), role, subset, split)
        source = Source({str(file): file for file in files.values()}, has_splits=True)
    else:
        is_pattern = "*" in name and not os.path.exists(name)  # noqa: PTH110
        found = sorted(glob.glob(name, recursive=True)) if is_pattern else [name]  # noqa: PTH207
        source = Source({file: Path(file) for file in found})
    if not source.files:
        raise BadInput(f"`data.{role}`: no file matches {name}.")
    if (split or subset) and not source.has_splits:
        raise BadInput(f"A {'split' if split else 'subset'} is for a folder or a Hub data set, and {name} names files.")
    return source


def as_saved(source: Source) -> Source:
    """In a `save_to_disk` folder, keeps only the files in state.json, not the caches of `map` and `filter`."""
    named: dict[Path, set[str]] = {}
    for folder in {file.parent for file in source.files.values() if file.suffix == ".arrow" and len(source.files) > 1}:
        with suppress(FileNotFoundError):
            try:
                named[folder] = {
                    entry["filename"] for entry in json.loads((folder / _STATE).read_bytes())["_data_files"]
                }
            except (ValueError, KeyError, TypeError) as error:
                raise BadInput(f"{folder / _STATE} does not list the data set's files: {error!r}.") from None
    if missing := [
        str(folder / name) for folder, names in named.items() for name in names if not (folder / name).exists()
    ]:
        raise BadInput(f"A {_STATE} names files that are not there: {some_of(missing)}.")
    kept = {key: file for key, file in source.files.items() if file.name in named.get(file.parent, {file.name})}
    return replace(source, files=kept)


def _on_hub(name: str, role: str, subset: str | None, split: str | None, revision: str | None) -> Source:
    from grpo.data.hub_snapshot import Snapshot

    parts = name.removeprefix(HUB).rstrip("/").split("/", 2)
    if not name.startswith(HUB) or len(parts) < 2:
        raise BadInput(f"Write a data set on the Hub as OWNER/NAME or {HUB}OWNER/NAME/FILE, and not {name}.")
    repository = "/".join(parts[:2])
    failure = f"`data.{role}`: {repository} is no path here, and cannot be fetched from the Hub"
    snapshot = Snapshot(repository, "dataset", revision, failure)

    def fetch(patterns: Sequence[str]) -> dict[str, Path]:
        names = snapshot.find(patterns)
        if list(patterns) != [_README]:  # Only the README may be missing.
            snapshot.raise_refusal([p for p in patterns if p not in names])
        return snapshot.download(names)

    files = fetch(parts[2:]) if parts[2:] else _split_files(repository, fetch, role, subset, split)
    commit = snapshot.folder.name if files else None
    return Source({f"{HUB}{repository}/{within}": file for within, file in files.items()}, commit, not parts[2:])


def _matching(folder: Path, patterns: Sequence[str]) -> dict[str, Path]:
    visible = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 (Path's lists hidden files too)
    names = [name for name in sorted(visible) if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return {name: folder / name for name in names if (folder / name).is_file()}


def _split_files(name: str, fetch: Fetch, role: str, subset: str | None, split: str | None) -> dict[str, Path]:
    """By the Hub's conventions: as the README's header says, or else by the files' names."""
    wanted = (split,) if split else _USUAL_SPLITS[role]
    config = _config(name, fetch([_README]).get(_README), subset)
    within = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    if declared := _declared_splits(config.get("data_files")):
        for choice in wanted:
            if choice in declared:
                return _data_files(
                    fetch([within + form for p in declared[choice] for form in {p, p.replace("**/", "")}])
                )
        raise BadInput(f"{name} has no split `{wanted[0]}`. Set `data.{role}_split` to one of {some_of(declared, 20)}.")
    for choice in wanted:
        found = fetch([f"{within}*{form}*" for form in {choice, choice.title(), choice.upper()}])
        if files := _data_files({key: file for key, file in found.items() if _is_named(key, choice)}):
            return files
    files = _data_files(fetch([f"{within}*.{suffix}*" for suffix in FORMATS]))
    if split or any(_is_named(key, usual) for key in files for group in _USUAL_SPLITS.values() for usual in group):
        raise BadInput(f"{name} has no split `{wanted[0]}`. Its data files are: {some_of(files, 10) or 'none'}.")
    return files


def _config(name: str, readme: Path | None, subset: str | None) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    try:
        listed = (metadata_load(readme) or {}).get("configs", []) if readme else []
        configs = {config.get("config_name", "default"): config for config in listed}
    except Exception as error:  # YAML's own, or a header of another shape.
        raise BadInput(f"The header of the README.md of {name} cannot be read: {error}") from None
    if not configs:
        return {"data_dir": subset}
    defaults = [key for key, config in configs.items() if config.get("default")] or ["default"]
    chosen = subset or (next(iter(configs)) if len(configs) == 1 else defaults[0])
    if chosen not in configs:
        raise BadInput(
            f"Set `data.subset` (or `data.eval_subset`) to one of the subsets of {name}: {some_of(configs, 20)}."
        )
    return dict(configs[chosen])


def _declared_splits(data_files: Any) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for entry in _listed(data_files or []):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        splits.setdefault(str(split), []).extend(map(str, _listed(paths)))
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_named(path: str, split: str) -> bool:
    return bool(re.search(rf"(?<![A-Za-z]){re.escape(split)}(?![A-Za-z])", path, re.IGNORECASE))


def _data_files(files: dict[str, Path]) -> dict[str, Path]:
    formats = {name: format_of(name) for name in files if Path(name).name not in _NOT_DATA}
    best = next((kind for kind in FORMATS if kind in formats.values()), "")
    stems = {name: Path(name).name.partition(".")[0] for name, kind in formats.items() if kind}
    chosen = {name: files[name] for name in stems if formats[name] == best}
    if others := [name for name, stem in stems.items() if stem not in map(stems.get, chosen)]:
        raise BadInput(
            f"Beside {some_of(chosen)} there is {some_of(others)} in another format. Name the files with a pattern."
        )
    return chosen
