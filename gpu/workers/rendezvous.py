"""How the ranks of a group find each other. The flow passes these on, and needs no torch for it."""

from dataclasses import dataclass
from pathlib import Path

# A file on a local cluster, which then opens no port for it. Else a host and a port.
Rendezvous = Path | tuple[str, int]


@dataclass(frozen=True)
class GroupRank:
    rank: int = 0
    size: int = 1
    rendezvous: Rendezvous | None = None
    group: str = ""
    """Several groups can meet at one place."""
