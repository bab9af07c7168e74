"""A Slurm allocation: one that the flow submits and cancels, or the one that it was started in."""

import getpass
import hashlib
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu.cluster import slurm_options
from gpu.cluster.ray_start import is_loopback, own_address_towards
from gpu.processes.variables import python_module
from grpo.errors import BadInput, NeverScheduled, Unavailable, some_of
from grpo.planning.placement import nodes_needed
from grpo.planning.plan import Plan

_COMMAND_SECONDS = 120
_REFRESH_SECONDS = 10
_LEAVING_SECONDS = 60
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED")
_PASSING_REFUSALS = ("Unable to contact slurm controller", "Socket timed out", "temporarily")
_REFUSED = "Slurm refuses the allocation: "
_UNSEEN = "That happens, for one, when its nodes cannot see the run folder."
_CARRIED = "GRPOFLOW_FOR_NODES_"
_IF_SEEN = 'test -r "$0" && exec "$@"; echo "job $SLURM_JOB_ID is blind on $SLURMD_NODENAME"; exit 1'
# It only holds the nodes, and lets them go if the flow's machine has stopped renewing the lease in $1.
_BATCH_SCRIPT = """#!/bin/sh
misses=0
while [ $misses -lt 3 ]; do
    if [ -n "$(find "$1" -mmin -15)" ]; then misses=0; else misses=$((misses + 1)); fi
    sleep 30
done
"""


def enclosing_job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


@dataclass(frozen=True)
class Job:
    state: str
    seconds_left: float = math.inf
    nodes: str = ""
    is_preempted: bool = False
    """Also during its grace time, while it is still RUNNING."""

    @property
    def ending(self) -> str | None:
        """How it has ended or is about to. squeue says only COMPLETING while the job's processes live."""
        if self.is_preempted:
            return "PREEMPTED"
        if self.seconds_left <= 2:
            return "TIMEOUT"
        return None if self.state == "RUNNING" else self.state


def look_up(job: str | None) -> Job | None:
    """None if the controller does not answer just now."""
    fields = "--Format=State:|,TimeLeft:|,NodeList:|,PreemptTime:"
    done = _run(["squeue", "--noheader", "--states=all", f"--job={job}", fields])
    if not done.stdout.strip():
        return Job("GONE") if not done.returncode or "Invalid job id" in done.stderr else None
    state, left, nodes, preempted = done.stdout.splitlines()[0].strip().split("|")
    return Job(state, parse_duration(left), nodes, preempted[:1].isdigit())


def sbatch_options(plan: Plan) -> list[str]:
    """Those that this site accepts. On a machine without Slurm, those that a run would try first."""
    requests = _requests(plan, frozenset())
    return _first_accepted(requests, _test_only)[0] if is_installed() else requests[0]


def require_accepted(plan: Plan, excluded: frozenset[str] = frozenset()) -> None:
    """Asks Slurm whether it would take the request, and submits nothing."""
    if address := plan.recipe.cluster.slurm.head_address:
        _resolve_head_address(address)
    if enclosing_job() is None:
        _first_accepted(_requests(plan, excluded), _test_only)
    elif (held := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) < (needed := nodes_needed(plan.request)):
        raise BadInput(f"The run needs {needed} node(s), and the Slurm job that it was started in has {held}.")


def is_installed() -> bool:
    return shutil.which("sbatch") is not None


def carried(variables: Mapping[str, str]) -> dict[str, str]:
    """For the environment of the launcher. Under other names, they have no effect on srun itself."""
    return {_CARRIED + name: value for name, value in variables.items()}


class Allocation:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._logs = plan, folder / "logs"
        self._name = f"grpoflow-{hashlib.sha256(bytes(folder)).hexdigest()[:12]}"
        self._renewer: subprocess.Popen[bytes] | None = None
        self.job = enclosing_job()
        self.is_inherited = self.job is not None
        self._end, self._refreshed = math.inf, -math.inf
        self._nodes = ""

    def submit(self, excluded: frozenset[str]) -> None:
        if self.is_inherited:
            return
        cancel_by_name(self._name)  # One may be left from a flow whose machine was lost.
        requests = _requests(self._plan, excluded)
        # A real submission may be queued for ever where a test is refused. And a test is refused while nodes are down.
        with suppress(BadInput):
            requests = requests[requests.index(_first_accepted(requests, _test_only)[0]) :]
        lease = self._logs / ".lease"
        lease.touch()
        # Before the job exists, so that no moment's SIGKILL leaves it behind.
        command = [*python_module("gpu.cluster.lease_renewer"), self._name, str(lease)]
        self._renewer = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        where = [f"--job-name={self._name}", f"--chdir={self._logs}"]
        assert self._renewer.stdin
        pipe = self._renewer.stdin.fileno()  # With it, an sbatch that outlives the flow makes the lease renewer wait.
        _, printed = _first_accepted(
            requests,
            lambda options: _sbatch(["--output=slurm-%j.log", *options, *where, "--parsable"], [str(lease)], pipe),
        )
        self.job = printed.strip().splitlines()[-1].partition(";")[0]

    def wait_until_granted(self) -> None:
        limit, began = self._plan.recipe.cluster.wait_seconds, time.monotonic()
        while (state := self._refresh(default="PENDING").state) in _WAITING:
            waited = time.monotonic() - began
            if limit is not None and waited > limit:
                reason = _run(["squeue", "--noheader", f"--job={self.job}", "--format=%r"]).stdout.strip()
                raise NeverScheduled(
                    f"Slurm has not granted the {nodes_needed(self._plan.request)} node(s) within the {limit:g} s of "
                    f"`cluster.wait_seconds`. Its reason: {reason}."
                )
            time.sleep(min(0.5 + waited / 20, 30))
        if state != "RUNNING":
            raise Unavailable(f"The Slurm job {self.job} became {state} before the run could use it. {_UNSEEN}")

    def seconds_left(self) -> float:
        """By Slurm's own count, which an administrator can change."""
        if time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self._refresh(default="RUNNING")
        return self._end - time.monotonic()

    def ending(self) -> str | None:
        """How the job has ended, such as TIMEOUT or PREEMPTED. None while it runs."""
        return self._refresh(default="RUNNING").ending

    def node_names(self) -> list[str]:
        return self._of_nodes("%N")

    def blind_nodes(self) -> set[str]:
        """Those on which Ray did not start because they cannot see the run folder."""
        return set(
            re.findall(rf"job {self.job} is blind on (\S+)", (self._logs / "ray.log").read_text("utf-8", "replace"))
        )

    def head_address(self) -> str:
        """Loopback only if every node is this machine."""
        chosen, own, unknown = self._plan.recipe.cluster.slurm.head_address, [], []
        if chosen and not is_loopback(resolved := _resolve_head_address(chosen)):
            return chosen
        # A node's name may lead to loopback here: Debian's /etc/hosts has 127.0.1.1 for the machine's own.
        for node in self._of_nodes("%o"):
            try:
                own.append(own_address_towards(node))
            except OSError as error:
                unknown.append(f"{node} ({error.strerror})")
                continue
            if not is_loopback(own[-1]):
                break
        if not own or (unknown and is_loopback(own[-1])):
            raise Unavailable(
                f"This machine finds no route to the nodes {some_of(unknown) or self._nodes}. "
                "Set `cluster.slurm.head_address` to the IP address at which they reach it."
            )
        if chosen and not is_loopback(own[-1]):
            raise BadInput(
                f"`cluster.slurm.head_address`: {chosen} is the loopback address {resolved} on this machine, where "
                f"other nodes cannot reach it. Leave it unset, or give an IP address such as {own[-1]}."
            )
        return chosen or own[-1]

    def launcher(self, code: Path) -> list[str]:
        """The srun that starts Ray on the nodes."""
        cluster, on_gpus, nodes = (
            self._plan.recipe.cluster,
            self._plan.device == "cuda",
            nodes_needed(self._plan.request),
        )
        resources = (
            [f"num-gpus={cluster.gpus_per_node}"] if on_gpus else [f"num-cpus={cluster.gpus_per_node}", "num-gpus=0"]
        )
        # The driver has a home and a folder of its own, which the nodes lack.
        variables = {"HOME": str(Path.home()), "RAY_TMPDIR": "/tmp"}
        variables = {name: value for name, value in variables.items() if name not in cluster.env}
        # Every account can read a command line, so the user's values travel in srun's environment.
        taking_over = "".join(f'export {name}="${{{_CARRIED}{name}?}}"; ' for name in cluster.env)
        theirs = cluster.variables.get("PYTHONPATH") or os.environ.get("PYTHONPATH")
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(code), theirs]))
        return [
            *("srun", f"--jobid={self.job}", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"),
            *("--overlap", "--whole", "--kill-on-bad-exit=1", "--export=ALL", "--mpi=none", f"--chdir={self._logs}"),
            *([f"--gres=gpu:{cluster.gpus_per_node}"] if on_gpus and self._step_must_ask_for_gpus() else []),
            *cluster.slurm.srun,
            *("sh", "-c", taking_over + _IF_SEEN, str(code)),
            *("env", *(f"{name}={value}" for name, value in variables.items())),
            *python_module("gpu.cluster.ray_start", cluster.py_executable or sys.executable),
            *(f"--resource={resource}" for resource in resources),
            *(["--ports", *map(str, cluster.ports)] if cluster.ports else []),
        ]

    def release(self) -> None:
        if self._renewer:
            assert self._renewer.stdin
            self._renewer.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._renewer.wait(_LEAVING_SECONDS)
            cancel_by_name(self._name)
            deadline = time.monotonic() + _LEAVING_SECONDS
            while _run(["squeue", "--noheader", f"--name={self._name}"]).stdout and time.monotonic() < deadline:
                time.sleep(0.25)
            self._renewer = None

    def _step_must_ask_for_gpus(self) -> bool:
        """A step inherits GPUs that the job asked for by node. With `--gpus` or only `--exclusive`, it lacks some."""
        if slurm_options.gpu_options(slurm_options.by_name(self._plan.recipe.cluster.slurm.srun)):
            return False
        per_node = _run(["squeue", "--noheader", f"--job={self.job}", "--Format=tres-per-node:"]).stdout
        return "gpu" not in per_node and any("gpu" in resources for resources in self._of_nodes("%G"))

    def _refresh(self, default: str) -> Job:
        job, self._refreshed = look_up(self.job), time.monotonic()
        if job is None or job.state == "GONE":
            return Job(job.state if job else default, self._end - time.monotonic())
        if job.state == "RUNNING":
            self._end, self._nodes = time.monotonic() + (0 if job.is_preempted else job.seconds_left), job.nodes
        return job

    def _of_nodes(self, field: str) -> list[str]:
        command = ["sinfo", "--noheader", "--all", "--Node", f"--nodes={self._nodes}", f"--format={field}"]
        return list(dict.fromkeys(_run(command).stdout.split()))


def parse_duration(text: str) -> float:
    """As squeue writes what is left: [[DAYS-]HOURS:]MINUTES:SECONDS, or a word."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){1,2}", text):
        return 0.0 if text == "INVALID" else math.inf
    parts = map(int, reversed(re.split("[-:]", text)))
    return float(sum(part * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))


def cancel_by_name(name: str) -> None:
    _run(["scancel", f"--name={name}", f"--user={getpass.getuser()}"])


def _resolve_head_address(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        kind = Unavailable if getattr(error, "errno", None) == socket.EAI_AGAIN else BadInput
        raise kind(f"`cluster.slurm.head_address`: this machine finds no IPv4 address for {name}: {error}") from None


def _requests(plan: Plan, excluded: frozenset[str]) -> list[list[str]]:
    theirs = slurm_options.users_options(plan, os.environ)
    has_segments = bool(plan.recipe.cluster.segment_size) and _has_segments()
    cap = _memory_cap(theirs.get("partition")) if is_installed() and shutil.which("scontrol") else None
    return slurm_options.requests(plan, theirs, excluded, has_segments=has_segments, memory_cap=cap)


def _memory_cap(partition: str | None) -> str | None:
    config, partitions = (_run(["scontrol", "--all", "--oneliner", "show", part]) for part in ("config", "partition"))
    for done in (config, partitions):
        if _is_passing(done):
            raise Unavailable(f"Slurm does not answer: {' '.join(done.stderr.split())}")
    return slurm_options.memory_cap(config.stdout, partitions.stdout, partition)


def _first_accepted(requests: list[list[str]], send: Callable[[list[str]], str]) -> tuple[list[str], str]:
    """Returns the request, and what sbatch printed."""
    refusals = []
    for options in requests:
        try:
            return options, send(options)
        except BadInput as refusal:
            refusals.append(str(refusal))
    # The last request asks for the least, so its refusal says best what is wrong.
    reasons = dict.fromkeys(reason.removeprefix(_REFUSED).rstrip(".") for reason in reversed(refusals))
    message = f"{_REFUSED}{'. Asked in another way: '.join(reasons)}."
    if "Invalid generic resource" in message:
        message += " If this cluster does not count GPUs, add `--gres=none` to `cluster.slurm.sbatch`."
    raise BadInput(message)


def _test_only(options: list[str]) -> str:
    return _sbatch(["--test-only", *options], [])


def _is_passing(done: subprocess.CompletedProcess[str]) -> bool:
    return done.returncode < 0 or any(text in done.stderr for text in _PASSING_REFUSALS)


def _has_segments() -> bool:
    return not is_installed() or "--segment" in _run(["sbatch", "--help"]).stdout


def _sbatch(options: list[str], arguments: list[str], *inherited: int) -> str:
    done = _run(["sbatch", *options, *(["/dev/stdin", *arguments] if arguments else [])], _BATCH_SCRIPT, inherited)
    if done.returncode:
        raise (Unavailable if _is_passing(done) else BadInput)(_REFUSED + " ".join(done.stderr.split()))
    return done.stdout


def _run(command: list[str], text: str = "", inherited: tuple[int, ...] = ()) -> subprocess.CompletedProcess[str]:
    # These would change what the commands list and print.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))}
    try:
        return subprocess.run(
            command, input=text, env=env, capture_output=True, text=True, timeout=_COMMAND_SECONDS, pass_fds=inherited
        )
    except FileNotFoundError:
        raise BadInput(f"`cluster.kind` is slurm, but this machine has no `{command[0]}`.") from None
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(command, -1, "", f"{command[0]} did not answer.")
