"""What the flow's process and the Ray driver say to each other."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

Lane = Literal["urgent", "saving"]
"""A second and a third thread of a worker. Their calls do not wait for its ordinary ones."""


@dataclass(frozen=True)
class Setup:
    """How the driver comes by its Ray cluster."""

    kind: Literal["local", "ray", "slurm"]
    silence_seconds: float
    address: str | None = None
    """Of the cluster to attach to, or at which the head is to listen."""
    ports: list[int] | None = None
    launcher: list[str] = field(default_factory=list)
    """The command that has the allocation's nodes join. The head's address is added to it."""
    launcher_env: dict[str, str] = field(default_factory=dict, repr=False)
    runtime_env: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    """Variables for all processes of a Ray cluster that is started for the run."""


@dataclass(frozen=True)
class Inspect:
    """Asks for a `NodeReport` of each node that answers."""

    resource: str
    paths: list[str]
    logs: str
    """The run's folder of logs. A process that still writes to a worker's log there is left over, and is killed."""


@dataclass(frozen=True)
class NodeReport:
    id: str
    name: str
    address: str
    free: int
    cores: int
    domain: str | None
    rank: str
    unseen: list[str]
    """Those of the paths that it cannot see."""


@dataclass(frozen=True)
class Reserve:
    """Asks for the ids of the GPUs that were granted on each node, or None if another job was faster."""

    resource: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Spawn:
    worker: str
    node: str | None
    log: Path
    workdir: Path
    env: dict[str, str]


@dataclass(frozen=True)
class Call:
    workers: tuple[str, ...]
    """All get the same call. Their replies are numbered upwards from the request's number."""
    payload: bytes
    """Pickled, so that the driver needs none of the classes in it."""
    lane: Lane | None = None


@dataclass(frozen=True)
class Stop:
    worker: str
    pid: int


class Reply(NamedTuple):
    request: int
    payload: bytes | None
    """A pickled result or exception. None if the worker has died."""
    death: str = ""


@dataclass(frozen=True)
class Shutdown:
    """Why the driver gives the cluster up."""

    reason: str
    node: str | None = None
    is_permanent: bool = False


Request = Inspect | Reserve | Spawn | Call | Stop
