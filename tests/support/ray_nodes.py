"""A real Ray cluster of several nodes on this machine, as an operator would start it."""

import subprocess
import sys
import uuid

import psutil

from gpu.cluster.ray_start import new_scratch
from gpu.processes.supervisor import kill_tree
from gpu.processes.variables import NO_TELEMETRY
from tests.support.project import wait_for

HEAD = "127.0.0.2:6390"
_FREE_PORTS = [f"--{name}-port=0" for name in ("min-worker", "max-worker", "dashboard-agent-listen", "metrics-export")]


class RayNodes:
    def __init__(self, inside, env):
        self.scratch, self._inside, self._nodes = new_scratch(), inside, {}
        self.client_env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_TMPDIR": str(self.scratch),
        }
        self.client_env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        quick_to_notice = {"RAY_health_check_period_ms": "1000", "RAY_health_check_initial_delay_ms": "1000"}
        self._env = env | NO_TELEMETRY | self.client_env | quick_to_notice | {"HOME": str(self.scratch)}
        del self._env["TEST_PROJECT"]
        self._start(
            "head",
            ["--head", "--port=6390", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--no-monitor"],
        )

    def add(self, name, *options, env=(), prefix=()):
        self._start(name, [f"--address={HEAD}", *options], dict(env), prefix)

    def lose(self, name):
        kill_tree(self._nodes.pop(name).pid)

    def node_of(self, pid):
        parents = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(name for name, process in self._nodes.items() if process.pid in parents)

    def actors(self):
        children = [
            child for node in self._nodes.values() for child in psutil.Process(node.pid).children(recursive=True)
        ]
        return [child for child in children if child.is_running() and child.name().startswith("ray::WorkerActor")]

    def _start(self, name, options, env=None, prefix=()):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--node-ip-address=127.0.0.2"]
        log = self.scratch / f"{name}.log"
        with log.open("w") as output:
            self._nodes[name] = process = subprocess.Popen(
                [*self._inside, *prefix, *command, "--object-store-memory=100000000", *_FREE_PORTS, *options],
                env=self._env | {"PYTHONUNBUFFERED": "1"} | (env or {}),
                cwd=self.scratch,
                stdout=output,
                stderr=output,
            )
        wait_for(lambda: "--block" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
