"""The environment of every process that grpoflow starts."""

import os
import sys

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on Linux too.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def child_environment() -> dict[str, str]:
    # Under `uv run`, Ray would upload the working folder and build a new environment from it.
    return os.environ | NO_TELEMETRY | _LOOPBACK | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "PYTHONUNBUFFERED": "1"}


def python_module(name: str) -> list[str]:
    """-P keeps the working folder off the path, where a user's own `gpu/` or `tasks.py` would hide ours."""
    return [sys.executable, "-P", "-m", name]
