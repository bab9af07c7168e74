"""The list of files that a publication leaves in its folder. It shows damage, and whose the folder is."""

from importlib.metadata import version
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
    loads_with: str | None = None
    """The release of transformers with which these files have passed all that `grpoflow verify` checks."""
    tensors: int | None = None

    def vouches_for(self, folder: Path) -> bool:
        """Whether a folder whose files match their hashes needs no further check."""
        entries = [*folder.rglob("*")]
        present = {str(file.relative_to(folder)) for file in entries if file.is_file()}
        is_as_written = present == {*self.files, RECEIPT} and not any(entry.is_symlink() for entry in entries)
        return is_as_written and self.loads_with == version("transformers")


def write_receipt(
    folder: Path, step: int | None, owner: str | None, lineage: list[str], verified_tensors: int | None = None
) -> None:
    receipt = Receipt(step=step, files=record_files(folder), owner=owner, lineage=lineage, tensors=verified_tensors)
    receipt.loads_with = version("transformers") if verified_tensors else None
    (folder / RECEIPT).write_text(receipt.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_receipt(folder: Path) -> Receipt | None:
    if not (folder / RECEIPT).exists():
        return None
    try:
        return Receipt.model_validate_json((folder / RECEIPT).read_bytes())
    except ValueError:
        raise Damaged(f"{folder} is damaged: {RECEIPT} cannot be read.") from None
