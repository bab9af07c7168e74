"""Debian's Slurm with three nodes on this machine, in a network of its own."""

import os
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import require_program
from tests.support.network import private_network
from tests.support.project import wait_for

NODES = ("n1", "n2", "n3")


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


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}(127.0.0.1)",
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
    }
    nodes = [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={17001 + at} CPUs=2"
        for at, name in enumerate(NODES)
    ]
    partitions = ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=urgent Nodes=ALL PriorityTier=2"]
    lines = [*(f"{key}={value}" for key, value in settings.items()), *nodes, *partitions]
    return "\n".join(lines) + "\n"


@contextmanager
def running_slurm():
    for program in ("slurmctld", "slurmd", "munged"):
        require_program(program)
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, private_network() as inside:
        folder = Path(name)
        folder.chmod(0o755)
        for part in ("state", *(f"spool-{node}" for node in NODES)):
            (folder / part).mkdir()
        (folder / "slurm.conf").write_text(_configuration(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        slurm = Slurm(folder, inside)
        slurm("mungekey", "--create", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        slurm("munged", f"--socket={folder}/munge.socket", *files)
        slurm("slurmctld", "-c")
        for node in NODES:
            slurm("slurmd", "-N", node)
        wait_for(lambda: "SlurmdStartTime=None" not in slurm("scontrol", "show", "nodes"), 60, pause=0.3)
        yield slurm
