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


def write_receipt(folder: Path, step: int | None) -> None:
    (folder / RECEIPT).write_text(Receipt(step=step, files=record_files(folder)).model_dump_json(indent=1) + "\n")


def read_receipt(folder: Path) -> Receipt | None:
    if not (folder / RECEIPT).exists():
        return None
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except ValueError:
        raise Damaged(f"{folder} is damaged: {RECEIPT} cannot be read.") from None
