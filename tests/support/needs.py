"""What a test needs from the machine. A user may lack it, and CI must not."""

import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def long(*values):
    """A case that CI leaves to `make test-long`, since the others cover most of it."""
    return pytest.param(*values, marks=pytest.mark.long)


def _lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_module(name):
    if importlib.util.find_spec(name) is None:
        _lacking(name)


def require_fla():
    """No extra installs it, and this process hides its module."""
    if not any(importlib.metadata.distributions(name="fla-core")):
        pytest.skip("needs flash-linear-attention")


def require_program(name):
    return shutil.which(name) or _lacking(name)


def require_root():
    if os.geteuid():
        _lacking("root")


def unshared(*flags):
    """The start of a command that runs in new namespaces, as their root."""
    command = [require_program("unshare"), *([] if os.geteuid() == 0 else ["--map-root-user"]), *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        _lacking(f"permission for `unshare {' '.join(flags)}`")
    return command


def gsm8k_folder():
    """GSM8K's train.jsonl and test.jsonl are not part of the repository."""
    folder = Path(os.environ.get("GSM8K_FOLDER", REPOSITORY.parent / "shared" / "data" / "gsm8k"))
    if not (folder / "train.jsonl").exists():
        pytest.skip("needs GSM8K_FOLDER")
    return folder
