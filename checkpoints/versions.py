"""The versions that stored files are stamped with."""

import platform
import tomllib
from importlib import metadata
from pathlib import Path

from grpo.errors import BadInput

FORMAT = 2
_LIBRARIES = ("torch", "transformers", "peft", "vllm", "megatron-core", "ray", "prefect", "math-verify")


def own_version() -> str:
    """A source tree that is only on the path has no installed metadata, but it has its pyproject.toml."""
    for found in metadata.distributions(name="grpoflow"):
        return found.version
    try:
        project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    except FileNotFoundError:  # The copy of the packages that is shipped to workers.
        return "unknown"
    return str(project["version"])


def library_versions() -> dict[str, str]:
    installed = {name: found.version for name in _LIBRARIES for found in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "grpoflow": own_version()} | installed


def require_known_format(found: object, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise BadInput(f"{path} has format {found}, and this grpoflow reads up to format {FORMAT}. Upgrade grpoflow.")
