"""Writes the viewer's folder. A page on disk cannot fetch files, so the data is in scripts that each make one call."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from checkpoints.files import write_whole, writing_to
from checkpoints.history import breaks_in, evaluations_of
from checkpoints.journal.group_files import opened_parquet
from checkpoints.journal.journal import Journal
from checkpoints.report.charts import chart
from checkpoints.report.samples import SetViews
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.versions import own_version
from checkpoints.viewer.shards import shards_of
from checkpoints.viewer.vocabulary import vocabulary_in
from grpo.config.user_code import digest
from grpo.data.problems import Split
from grpo.errors import Damaged

_PAGE = ("index.html", "viewer.css", "viewer.js")


def write_viewer(runs: Sequence[RunFolder], warn: Callable[[str], None]) -> Path:
    """Into the first run's folder. Only the steps that are new since the last time are read."""
    records, folder = [run.require_record() for run in runs], runs[0].viewer
    with writing_to(folder):
        (folder / "data").mkdir(parents=True, exist_ok=True)
    is_clear = len({run.path.name for run in runs}) == len(runs)
    names = [run.path.name if is_clear else str(run.path) for run in runs]
    listed: list[dict[str, Any]] = [
        {
            "name": name,
            "steps": [*_steps(run, record, folder, warn)],
            "vocabulary": _vocabulary(run, record, folder, warn),
        }
        for name, run, record in zip(names, runs, records, strict=True)
    ]
    _write(folder, "runs", {"runs": listed, "curves": _curves(runs, names)})
    for name in _PAGE:
        write_whole(folder / name, Path(__file__).with_name(name).read_text(encoding="utf-8"))
    keys = {"runs", *(run["vocabulary"] for run in listed), *(step["key"] for run in listed for step in run["steps"])}
    for file in (folder / "data").glob("*.js"):
        if file.stem.removesuffix("-tokens") not in keys:
            file.unlink()
    return folder / _PAGE[0]


def _steps(run: RunFolder, record: RunRecord, folder: Path, warn: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    journals: dict[Split, Journal] = {"train": run.rollouts, "eval": run.evaluations}
    is_renumbered = any(event.get("key") == "evaluate.prompts" for event in run.events.read())
    for split, journal in journals.items():
        sets = SetViews(run, record.recipe, split)
        for step in journal.steps():
            views = sets.at(step)
            try:
                with writing_to(folder), TemporaryDirectory(dir=folder) as scratch:
                    if (file := _file_of(journal, step, Path(scratch), warn)) is None:
                        continue
                    with opened_parquet(file) as opened:
                        problems, status = opened.read(["problem"])["problem"].unique().to_pylist(), file.stat()
                    key = digest((record.id, split, step, status.st_size, status.st_mtime_ns, views, own_version()))
                    if not (folder / "data" / f"{key}.js").exists():
                        groups, tokens = shards_of(file, views)
                        _write(folder, f"{key}-tokens", tokens)
                        _write(folder, key, groups)
            except Damaged as damage:
                warn(f"{damage} It is left out.")
                continue
            yield {
                **{"split": split, "step": step, "key": key, "problems": problems, "sets": [*filter(None, views)]},
                # Which prompt a number stands for depends on how many held-out prompts were chosen.
                "numbering": len(problems) if is_renumbered and split == "eval" else 0,
                "hasLogprobs": not (record.recipe.algorithm.is_supervised and split == "train"),
            }


def _file_of(journal: Journal, step: int, scratch: Path, warn: Callable[[str], None]) -> Path | None:
    journal.damaged_commits.clear()
    file = journal.as_one_file(step, scratch)
    if journal.has_ledger(step):  # Otherwise the run has compacted the step meanwhile, and removed its commits.
        for damage in journal.damaged_commits:
            warn(f"{damage} Its groups are left out.")
    return file if file.exists() else None


def _vocabulary(run: RunFolder, record: RunRecord, folder: Path, warn: Callable[[str], None]) -> str | None:
    """The key of the file with each id's text. None if no tokenizer is at hand, and the viewer then shows the ids."""
    bases = (run.checkpoints.path(step) / "base" for step in run.checkpoints.steps())
    files = (place / "tokenizer.json" for place in (run.model, *bases, record.model.folder))
    if (file := next((file for file in files if os.access(file, os.R_OK)), None)) is None:
        return None
    if not (folder / "data" / f"{(key := digest(record.model.fingerprint))}.js").exists():
        try:
            _write(folder, key, vocabulary_in(file))
        except Damaged as damage:
            warn(f"{damage} Tokens are shown as their ids.")
            return None
    return key


def _curves(runs: Sequence[RunFolder], names: Sequence[str]) -> dict[str, str]:
    """For each metric, a chart with a curve for each run."""
    metrics, curves = [run.metrics.read() for run in runs], {}
    pairs = zip(runs, metrics, strict=True)
    breaks = sorted({step for run, lines in pairs for step in breaks_in(run, evaluations_of(run, lines))})
    for key in dict.fromkeys(key for lines in metrics for line in lines for key in line if key != "step"):
        merged = [
            {"step": line["step"], str(at): line[key]}
            for at, lines in enumerate(metrics)
            for line in lines
            if key in line
        ]
        cuts = breaks if "reward" in key or key.startswith("eval/") else []
        if picture := chart(merged, {str(at): name for at, name in enumerate(names)}, 520, 280, cuts):
            curves[key] = picture
    return dict(sorted(curves.items(), key=lambda pair: (pair[0] not in ("reward/mean", "eval/reward"), pair[0])))


def _write(folder: Path, key: str, data: object) -> None:
    write_whole(
        folder / "data" / f"{key}.js", f"arrived({json.dumps(key)}, {json.dumps(data, separators=(',', ':'))})\n"
    )
