"""Starts Ray for a Slurm allocation: its head beside the driver, and, as a program under srun, each of its nodes."""

import argparse
import ipaddress
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpu.cluster.srun import NODE_FAILURE
from gpu.cluster.topology import node_labels, node_name
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import python_module
from grpo.clock import awake

# Only small messages pass through it, and Ray's default is a third of the machine's memory.
OBJECT_STORE_BYTES = 2**30
# Ray puts sockets some 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_FOLDER = 18
_HEAD_SECONDS = 120
_PATIENCE_SECONDS = 60
_LANES = 4
_SERVICES = (
    "node-manager",
    "object-manager",
    "runtime-env-agent",
    "dashboard-agent-grpc",
    "dashboard-agent-listen",
    "metrics-export",
)
_HEAD_SERVICES = ("ray-client-server",)


def new_scratch() -> Path:
    usual = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="grpo-", dir=usual if len(usual) <= _LONGEST_TEMP_FOLDER else "/tmp"))
    # Unless this file is in its home, Ray's head asks cloud metadata addresses which cloud it is on.
    (scratch / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    return scratch


def start_head(address: str, ports: list[int] | None) -> str:
    """It takes no work itself. Returns HOST:PORT."""
    (port,) = _free_ports(1, range(ports[0], ports[0] + 10) if ports else None)
    options = ["--head", f"--port={port}", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--no-monitor"]
    subprocess.run(_ray_start(address, ports, _SERVICES + _HEAD_SERVICES, options), check=True, timeout=_HEAD_SECONDS)
    return f"{address}:{port}"


def own_address_towards(host: str) -> str:
    family, _, _, _, target = socket.getaddrinfo(host, 9, socket.AF_INET, socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This only looks the route up.
        address: str = probe.getsockname()[0]
    # Ray would replace this one with its own guess.
    return "127.0.0.2" if address == "127.0.0.1" else address


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _ray_start(address: str, ports: list[int] | None, services: tuple[str, ...], options: list[str]) -> list[str]:
    """Of a range, the first ten ports are for the head, the next ninety for services, and the rest for workers."""
    # Services bind late, so a head and nodes that share a machine draw from separate pools.
    pool = 0 if "--head" in options else 1 + int(os.environ.get("SLURM_NODEID", 0)) % (_LANES - 1)
    services_ports = ports and range(ports[0] + 10 + pool, ports[0] + 100, _LANES)
    chosen = _free_ports(len(services), services_ports) if services_ports else [0] * len(services)
    if not ports and services[-1] in _HEAD_SERVICES:  # For that one, Ray refuses port 0.
        chosen[-1:] = _free_ports(1, None)
    first, last = (ports[0] + 100, ports[1]) if ports else (0, 0)
    return [
        *python_module("ray.scripts.scripts"),
        *("start", f"--node-ip-address={address}", f"--object-store-memory={OBJECT_STORE_BYTES}"),
        *(f"--{service}-port={port}" for service, port in zip(services, chosen, strict=True)),
        *(f"--min-worker-port={first}", f"--max-worker-port={last}", "--disable-usage-stats", *options),
    ]


def _free_ports(count: int, span: range | None) -> list[int]:
    """Ray cannot take a bound socket. In random order, two that start at once rarely meet, and a retry mends that."""
    candidates = random.sample(span, len(span)) if span else [0] * count
    found: list[int] = []
    for port in candidates:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            found.append(probe.getsockname()[1])
        if len(found) == count:
            return found
    raise OSError("Too few ports are free in `cluster.ports`.")


def _join(head: str, resources: list[str], ports: list[int] | None) -> None:
    """Stays for as long as the head does, so that a step whose srun was killed leaves nothing behind."""
    host, _, port = head.rpartition(":")
    # The head is up before srun starts, so a refusal now means a wrong address or a firewall.
    if error := _wait_for_head(host, int(port)):
        _give_up_on(head, error)
    labels = ",".join(f"{key}={value}" for key, value in node_labels().items())
    # In the head's folder, two nodes that start at once on one machine would take the same names for their sockets.
    scratch = new_scratch()
    options = [f"--address={head}", f"--labels={labels}", f"--temp-dir={scratch / 'ray'}", "--block", *resources]
    command = _ray_start(own_address_towards(host), ports, _SERVICES, options)
    ray = Supervised(command, env=os.environ, log=None, scratch=scratch)
    try:
        while ray.is_running():
            error = _wait_for_head(host, int(port))
            if isinstance(error, ConnectionRefusedError):
                print(f"The head at {head} has ended, so {node_name()} leaves.")
                return
            if error:
                _give_up_on(head, error)
            time.sleep(1)
    finally:
        ray.close()
    sys.exit(f"{NODE_FAILURE}Ray has ended on the node {node_name()}.")


def _wait_for_head(host: str, port: int) -> OSError | None:
    """Returns the error if the head refuses the connection, or stays out of reach for a minute."""
    deadline = awake() + _PATIENCE_SECONDS
    while True:
        try:
            socket.create_connection((host, port), 10).close()
            return None
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) or awake() > deadline:
                return error
        time.sleep(1)


def _give_up_on(head: str, error: OSError) -> NoReturn:
    sys.exit(
        f"{NODE_FAILURE}The node {node_name()} cannot reach Ray's head at {head} ({error.strerror or error}). "
        "Set `cluster.slurm.head_address` to an address of the flow's machine that the nodes can reach, "
        "or `cluster.ports` to ports that its firewall lets through."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--resource", action="append", default=[])
    parser.add_argument("--ports", type=int, nargs=2)
    parser.add_argument("head")
    given = parser.parse_args()
    _join(given.head, [f"--{resource}" for resource in given.resource], given.ports)
