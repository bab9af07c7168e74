"""What `grpoflow run` says while it starts."""

import io

import pytest

from checkpoints.run_log import RunLog
from flows.progress import showing_progress
from tests.flows.test_resume import interrupt
from tests.support.project import wait_for

pytestmark = pytest.mark.slow


def test_each_phase_before_the_first_step_is_told_while_it_lasts(project, inline, monkeypatch):
    phases = ["Starting the workers.", "Loading the model.", "Evaluating the model.", "Training has begun."]
    terminal, workers_started = io.StringIO(), RunLog.workers_started

    def wait_until_told(phase):
        wait_for(lambda: phase in terminal.getvalue(), 30)

    def once_told(*arguments):
        wait_until_told(phases[0])
        workers_started(*arguments)

    monkeypatch.setattr(RunLog, "workers_started", once_told)
    for method, phase in zip(("start_trainer", "score", "train"), phases[1:], strict=True):
        inline.before(method, lambda _, phase=phase: wait_until_told(phase))
    with showing_progress(project.folder, 4, terminal):
        interrupt(project, inline, "train", 2)
    assert [line for line in terminal.getvalue().splitlines() if not line.startswith("step ")] == phases
