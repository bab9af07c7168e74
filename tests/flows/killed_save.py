"""Runs the flow in a process that kills itself at a chosen change to the checkpoints folder."""

import os
import signal
import sys
from pathlib import Path

import pytest
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

from tests.support.inline_cluster import install


def run_until(project, server, overrides, last_change):
    """Without being killed, it writes the changes that it saw to `changes.txt`."""
    changes = []

    def watch(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        # `rmtree` gives names relative to a descriptor. The journal removes folders too, at moments of its own.
        is_removal = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        is_removal = is_removal and "/checkpoints/" in str(Path(f"/proc/self/fd/{arguments[1]}").readlink())
        if is_removal or ((is_write or event in ("os.mkdir", "os.rename")) and "/checkpoints/" in str(arguments[0])):
            changes.append(event)
            if len(changes) == last_change:
                os.kill(os.getpid(), signal.SIGKILL)

    install(pytest.MonkeyPatch())
    sys.addaudithook(watch)
    with temporary_settings({setting: server[setting.name] for setting in (PREFECT_API_URL, PREFECT_API_AUTH_STRING)}):
        project.flow(*overrides)
    (project.path / "changes.txt").write_text("\n".join(changes))
    os._exit(0)
