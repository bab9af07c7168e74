"""The `cluster` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grpo.config.redaction import resolved
from grpo.config.settings import Count, NonNegative, Settings, Text, refuse_clashes

Port = Annotated[int, Field(ge=1024, le=65535)]
Option = Annotated[str, Field(pattern=r"^-[^\x00]*$")]
LEAST_PORTS = 200


class Slurm(Settings):
    partition: Text | None = None
    """Unset: the cluster's default."""
    account: Text | None = None
    """Unset: your default."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] | Count | None = None
    """The time limit of one allocation: minutes, or as in `04:00:00`. Unset: the partition's."""
    exclusive: bool = True
    """Take whole nodes, with all their memory. With `false`, ask for cores and memory in `sbatch`."""
    sbatch: list[Option] = []
    """Further options of `sbatch`, each in one piece, such as `--qos=high`. Yours for memory or GPUs win."""
    srun: list[Option] = []
    """Further options of `srun`, such as `--container-image=IMAGE`."""
    head_address: Text | None = None
    """The address at which the nodes reach the flow's machine. Unset: the one from which that reaches them."""
    spare_seconds: NonNegative = 30.0
    """Stop this long before the time limit, on top of what a step and a save take."""


class Cluster(Settings):
    kind: Literal["local", "ray", "slurm"] = "local"
    """Start Ray on this machine, use a Ray cluster that it is part of, or start Ray in a Slurm allocation."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """What the workers compute on. `auto` is `cuda`, except on a local machine without a GPU."""
    gpus_per_node: Count | None = None
    """How many GPUs, or CPU workers, to use on each node. Slurm needs it. Unset: all that are free."""
    segment_size: Count | None = None
    """Take nodes in whole segments of this many from one NVLink domain."""
    address: Text | None = None
    """Of the Ray cluster's head, as HOST:PORT. Unset: `RAY_ADDRESS`, or the cluster that runs on this machine."""
    wait_seconds: NonNegative | None = None
    """How long to wait for nodes. Unset: ten minutes for Ray, and as long as Slurm's queue takes."""
    py_executable: Text | None = None
    """The Python that runs the workers, if it is not the flow's. It needs nothing of Prefect."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str | int] = {}
    """Environment variables of every worker. Give a [secret](secrets.md) as `${env:NAME}`."""
    ports: Annotated[list[Port], Field(min_length=2, max_length=2)] | None = None
    """First and last of 200 or more ports for Ray and the workers' rendezvous. Unset: any that are free."""
    scorers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Processes that run the plain reward functions. Unset: one for each core, and at most 16."""
    slurm: Slurm = Slurm()

    @property
    def is_local(self) -> bool:
        return self.kind == "local"

    @property
    def variables(self) -> dict[str, str]:
        return {name: resolved(str(value)) for name, value in self.env.items()}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        of_nodes = ("gpus_per_node", "segment_size", "wait_seconds", "ports")
        refuse_clashes(
            {
                **{
                    f"`{key}` is for `kind: ray` or `slurm`": self.is_local and getattr(self, key) is not None
                    for key in of_nodes
                },
                "`address` is for `kind: ray`": self.address and self.kind != "ray",
                "`address` is HOST:PORT. Ray Client is not supported": "://" in (self.address or ""),
                "`slurm` has settings, but `kind` is not slurm": self.slurm != Slurm() and self.kind != "slurm",
                "`kind: slurm` needs `gpus_per_node`": self.kind == "slurm" and not self.gpus_per_node,
                "`segment_size` needs `gpus_per_node`": self.segment_size and not self.gpus_per_node,
                f"`ports` must span at least {LEAST_PORTS}": self.ports
                and self.ports[1] - self.ports[0] + 1 < LEAST_PORTS,
                "`env` cannot set CUDA_VISIBLE_DEVICES, as each worker gets its own GPU": "CUDA_VISIBLE_DEVICES"
                in self.env,
            }
        )
        return self
