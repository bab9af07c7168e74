"""Debian's Slurm, with all its nodes on this machine and in a network of their own."""

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import require_program
from tests.support.network import debian_machines, private_network
from tests.support.project import wait_for

NODES = ("n1", "n2", "n3")
MACHINES = {"n1": "192.0.2.1", "n2": "192.0.2.2"}
NODE_MEGABYTES = 8000


class Slurm:
    def __init__(self, folder, inside):
        self.inside, self.env = inside, {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, **options):
        done = subprocess.run(
            [*self.inside, *command], env=os.environ | self.env, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def queue(self):
        return self("squeue", "--noheader", "--format=%i").split()

    def put_on_path(self, folder, monkeypatch, refused=()):
        """Lets this process use Slurm's commands. As some sites' do, they refuse options that start with `refused`."""
        folder.mkdir()
        rules = "".join(
            f'case " $*" in *" {start}"*) echo "{start} is not allowed" >&2; exit 1;; esac\n' for start in refused
        )
        for name in ("sbatch", "srun", "squeue", "sinfo", "scontrol", "scancel"):
            (folder / name).write_text(
                f'#!/bin/sh\n{rules}exec {shlex.join([*self.inside, shutil.which(name)])} "$@"\n'
            )
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.setenv("SLURM_CONF", self.env["SLURM_CONF"])


def _configuration(folder, controller, nodes, changes):
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": controller,
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=10",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "SlurmctldLogFile": folder / "controller.log",
        "SlurmdLogFile": folder / "%n.log",
        # There is no systemd to hand out control groups.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "ReturnToService": 2,
        "KillWait": 20,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "GresTypes": "gpu,scratch",
    } | changes
    has_gres = bool(settings["GresTypes"])
    nodes = [f"{node} CPUs=2 RealMemory={NODE_MEGABYTES}" + " Gres=gpu:2,scratch:1" * has_gres for node in nodes]
    partitions = ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=2"]
    lines = [*(f"{key}={value}" for key, value in settings.items() if value), *nodes, *partitions]
    return "\n".join(lines) + "\n"


@contextmanager
def running_slurm(**changes):
    """Three nodes on loopback. `changes` are to slurm.conf."""
    host = socket.gethostname().partition(".")[0]
    nodes = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={17001 + at}" for at, name in enumerate(NODES)
    ]
    with _folder() as folder, private_network() as inside:
        yield _start(folder, _configuration(folder, f"{host}(127.0.0.1)", nodes, changes), dict.fromkeys(NODES, inside))


@contextmanager
def slurm_on_debian_machines():
    """Two nodes that know each other by name, and each of which has a network stack and an /etc/hosts of its own."""
    nodes = [f"NodeName={name}" for name in MACHINES]
    with _folder() as folder, debian_machines(MACHINES, folder) as machines:
        yield _start(folder, _configuration(folder, f"n1({MACHINES['n1']})", nodes, {}), machines)


@contextmanager
def _folder():
    for program in ("slurmctld", "slurmd", "munged"):
        require_program(program)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


def _start(folder, configuration, machines):
    """`machines` has for each node the start of a command that runs on it. The first also has the controller."""
    for part in ("state", *(f"spool-{node}" for node in machines)):
        (folder / part).mkdir()
    (folder / "slurm.conf").write_text(configuration)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    # Slurm only asks that a GPU's device file exists.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\nName=scratch Count=1\n")
    slurm = Slurm(folder, machines["n1"])
    slurm("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    slurm("munged", f"--socket={folder}/munge.socket", *files)
    slurm("slurmctld", "-c")
    for node, inside in machines.items():
        Slurm(folder, inside)("slurmd", "-N", node)
    wait_for(lambda: "SlurmdStartTime=None" not in slurm("scontrol", "show", "nodes"), 60, pause=0.3)
    return slurm
