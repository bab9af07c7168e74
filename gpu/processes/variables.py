"""The environment of every process that grpoflow starts."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from grpo.planning.cuda_allocator import shareable_options

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# Ray lowers its workers' priority by 15, which starves them beside any other work.
USUAL_PRIORITY = {"RAY_worker_niceness": "0"}
_USERS_OFFLINE = "GRPOFLOW_USERS_HF_HUB_OFFLINE"
RANK_VARIABLE = "GRPOFLOW_RANK"
_USES_CUDA_IPC = "GRPOFLOW_USES_CUDA_IPC"
_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def child_environment(*, on_loopback: bool = True) -> dict[str, str]:
    # Under `uv run`, Ray would upload the working folder and build a new environment from it.
    env = os.environ | NO_TELEMETRY | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "PYTHONUNBUFFERED": "1"}
    return USUAL_PRIORITY | env | (_LOOPBACK if on_loopback else {})


def worker_environment(
    role: str, rank: int, gpu: str | None, cores: int, *, is_local: bool, uses_cuda_ipc: bool
) -> dict[str, str]:
    """For `enter_environment`, in the worker's own process."""
    env = NO_TELEMETRY | {
        RANK_VARIABLE: str(rank),
        _USES_CUDA_IPC: str(int(uses_cuda_ipc)),
        "CUDA_VISIBLE_DEVICES": gpu or "-1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores)) if is_local else str(cores),  # Ray sets 1.
    }
    if is_local:  # Ray's own processes have a scratch home.
        env["HOME"] = str(Path.home())
    # The model is on disk already. A reward or a tool may well fetch one of its own.
    offline = {"HF_HUB_OFFLINE": "1", _USERS_OFFLINE: os.environ.get("HF_HUB_OFFLINE", "0")}
    return env if role == "scorer" else env | offline


def enter_environment(env: Mapping[str, str]) -> None:
    """Before torch is imported. Only here is it known what the process has inherited from its node."""
    os.environ.update(env)
    if env.get(_USES_CUDA_IPC) == "1":
        os.environ.update(shareable_options(os.environ))


def episode_environment() -> dict[str, str]:
    """For tools. A pool of threads would not survive a fork, and a set must have the same order in every run."""
    env = (
        {"PYTHONHASHSEED": "0"}
        | child_environment(on_loopback=False)
        | {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1"}
        | without_proxy(os.environ)
    )
    return env | {"HF_HUB_OFFLINE": env[_USERS_OFFLINE]} if _USERS_OFFLINE in env else env


def without_proxy(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that keep requests to our own servers away from a proxy."""
    given = env.get("no_proxy") or env.get("NO_PROXY") or ""
    # A star stands for all hosts only when it is alone.
    hosts = "*" if given.strip() == "*" else ",".join(dict.fromkeys(filter(None, (*given.split(","), "127.0.0.1"))))
    return {"no_proxy": hosts, "NO_PROXY": hosts}


def python_module(name: str, interpreter: str = sys.executable) -> list[str]:
    """-P keeps the working folder off the path, where a user's own `gpu/` or `tasks.py` would hide ours."""
    return [interpreter, "-P", "-m", name]


def large_python_module(name: str, interpreter: str = sys.executable) -> list[str]:
    """For one that takes seconds to import."""
    return [*python_module("gpu.processes.garbage", interpreter), name]
