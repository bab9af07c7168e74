"""The list of files that a publication leaves in its folder. It shows damage, and whose the folder is."""

from pathlib import Path

from pydantic import BaseModel

from checkpoints.files import FileRecord, record_files
from checkpoints.versions import FORMAT
from grpo.errors import Damaged

RECEIPT = "grpoflow.json"


class Receipt(BaseModel):
    format: int = FORMAT
    step: int | None
    files: dict[str, FileRecord]
    owner: str | None = None
    """The id of the run that published it."""
    lineage: list[str] = []
    """The model, its parent, and so on, each in words."""


def write_receipt(folder: Path, step: int | None, owner: str | None, lineage: list[str]) -> None:
    receipt = Receipt(step=step, files=record_files(folder), owner=owner, lineage=lineage)
    (folder / RECEIPT).write_text(receipt.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_receipt(folder: Path) -> Receipt | None:
    if not (folder / RECEIPT).exists():
        return None
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except ValueError:
        raise Damaged(f"{folder} is damaged: {RECEIPT} cannot be read.") from None
