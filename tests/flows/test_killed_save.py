import shutil
import signal

import pytest

from checkpoints.store import verify_checkpoint
from tests.flows import killed_save
from tests.support.forked_cluster import CONTEXT, start_fork_server

pytestmark = pytest.mark.slow

SETTINGS = ("checkpoint.keep=1", "data.eval=null")


def test_a_run_killed_anywhere_in_a_save_resumes(project, inline, prefect_server, vllm_on_cpu):
    start_fork_server(vllm_on_cpu)
    project.flow(*SETTINGS, "steps=2")
    start = shutil.move(project.folder.path, project.path / "start")

    def run_until(change):
        shutil.rmtree(project.folder.path, ignore_errors=True)
        shutil.copytree(start, project.folder.path)
        process = CONTEXT.Process(target=killed_save.run_until, args=(project, prefect_server, SETTINGS, change))
        process.start()
        process.join()
        return process.exitcode

    assert run_until(None) == 0
    expected, changes = (project.weights(), project.learning()), (project.path / "changes.txt").read_text().split()
    # The last renames commit the new checkpoint, put its step's results in its manifest, and retire the old one.
    *_, commit, _, manifest, seal, retire = (at for at, change in enumerate(changes, 1) if change == "os.rename")
    points = {*range(1, commit, commit // 3), commit - 1, commit, manifest, seal, retire, retire + 1, retire + 4}
    assert len(points) >= 10
    survivors = set()
    for point in sorted(points):
        assert run_until(point) == -signal.SIGKILL
        store = project.folder.checkpoints
        survivors.add(tuple(verify_checkpoint(store.path(step)).step for step in store.steps()))
        project.flow(*SETTINGS)
        assert (project.weights(), project.learning()) == expected
        assert [path.name for path in store.folder.iterdir()] == ["step-000004"]
    assert survivors == {(2,), (2, 4), (4,)}
