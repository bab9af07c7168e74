"""Imports the few modules of `grpo` that run in the caller's own process."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


@functools.cache
def internal(name: str) -> ModuleType:
    """The caller may have a `grpo.py` of its own. That is set aside while ours is imported, and ours is then hidden."""
    spec = importlib.util.spec_from_file_location("grpo", Path(__file__).parents[1] / "grpo" / "__init__.py")
    assert spec and spec.loader
    if getattr(sys.modules.get("grpo"), "__file__", None) == spec.origin:
        return importlib.import_module(name)
    theirs = _take_modules()
    try:
        sys.modules["grpo"] = importlib.util.module_from_spec(spec)
        return importlib.import_module(name)
    finally:
        _take_modules()
        sys.modules.update(theirs)


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "grpo"}
