"""The versions that stored files are stamped with."""

import platform
from importlib import metadata
from pathlib import Path

from grpo.errors import BadInput

FORMAT = 1
_LIBRARIES = ("grpoflow", "torch", "transformers", "peft", "vllm", "megatron-core", "ray", "prefect", "math-verify")


def library_versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version()} | installed


def require_known_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise BadInput(f"{path} has format {found}, and this grpoflow reads up to format {FORMAT}. Upgrade grpoflow.")
