"""What the flow's process and the Ray driver say to each other."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Spawn:
    worker: str
    gpus: float
    log: Path
    pulse: Path
    workdir: Path
    env: dict[str, str]


@dataclass(frozen=True)
class Call:
    worker: str
    payload: bytes
    """Pickled, so that the driver needs none of the classes in it."""


@dataclass(frozen=True)
class Stop:
    worker: str
    pid: int | None


@dataclass(frozen=True)
class Reply:
    request: int
    payload: bytes | None
    """A pickled result or exception. None if the worker has died."""
    death: str = ""
