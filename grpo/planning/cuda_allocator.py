"""The options of torch's CUDA allocator under which CUDA IPC and vLLM's sleep fail."""

import re
from collections.abc import Mapping

from grpo.errors import BadInput

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_UNSHAREABLE = re.compile(r"\s*(expandable_segments\s*:\s*True|backend\s*:\s*cudaMallocAsync)\s*")


def shareable_options(env: Mapping[str, str]) -> dict[str, str]:
    """The allocator's variables in `env`, with the options that break sharing removed."""
    return {
        name: ",".join(option for option in env[name].split(",") if not _UNSHAREABLE.fullmatch(option))
        for name in _VARIABLES
        if name in env
    }


def require_shareable(cluster_env: Mapping[str, str]) -> None:
    for name in _VARIABLES:
        if found := _UNSHAREABLE.search(cluster_env.get(name, "")):
            raise BadInput(
                f"`cluster.env.{name}` has `{found[1]}`, which breaks the refit's CUDA IPC and vLLM's sleep. "
                "Remove that option, or set `generator.colocated=false`."
            )
