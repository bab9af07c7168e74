"""Whose model a destination holds, and whether a publication may replace it."""

from dataclasses import dataclass
from pathlib import Path

from checkpoints.publishing.receipt import Receipt
from checkpoints.run_folder import Publication, RunRecord
from grpo.config.user_code import digest
from grpo.errors import BadInput

REMEDY = "Choose another destination, or replace it with `publish.replace=true` (--replace of `grpoflow publish`)."


@dataclass(frozen=True)
class Claim:
    owner: str
    """A run's id, or what stands for the folder that the model comes from."""
    replaces: bool = False
    """The user has said that another's model may go."""
    earlier: tuple[Publication, ...] = ()
    """A receipt of format 1 names no owner, so there the run's own record decides."""

    @classmethod
    def of_run(cls, record: RunRecord, to: str, *, replaces: bool) -> "Claim":
        return cls(record.id, replaces or record.may_replace == to, tuple(record.publications))

    @classmethod
    def of_folder(cls, folder: Path, *, replaces: bool) -> "Claim":
        return cls(digest(str(folder.resolve())), replaces)

    def require_own(self, to: str, receipt: Receipt | None) -> None:
        """For a destination that is not empty."""
        if self.replaces or (receipt and receipt.owner == self.owner):
            return
        if receipt and not receipt.owner and any((p.to, p.step) == (to, receipt.step) for p in self.earlier):
            return
        what = "files that grpoflow did not publish" if receipt is None else next(iter(receipt.lineage), "a model")
        raise BadInput(f"The destination {to} holds {what}{', which came from elsewhere' * bool(receipt)}. {REMEDY}")
