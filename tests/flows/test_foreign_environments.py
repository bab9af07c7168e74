"""The examples for libraries that need a Python environment of their own. These tests install them."""

import shutil
import socket
import subprocess
import sys

import pytest

from flows.training import grpo
from tests.support.needs import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.long]

UV = REPOSITORY / ".tools" / "bin" / "uv"


def installed(example, tmp_path, *packages):
    folder = shutil.copytree(REPOSITORY / "examples" / example, tmp_path / example, ignore=lambda *_: [".venv"])
    for command in (["venv", "--python", sys.executable], ["pip", "install", "--compile-bytecode", *packages]):
        subprocess.run([UV, "--quiet", *command], cwd=folder, check=True)
    return folder


def first_step(folder, project, tiny, *settings):
    common = f"model.name={tiny()}", f"output={project.folder.path}", "steps=1", "publish.enabled=false"
    grpo(str(folder / "recipe.yaml"), [*common, *settings])
    assert project.learning()[0]["logprob_error"] < 1.1 and project.learning()[0]["unscored"] == 0
    return [(group, c) for group in project.folder.rollouts.read(1).groups for c in group.completions]


def test_a_taskset_of_verifiers_is_played_and_gives_its_reward(project, inline, tiny, tmp_path):
    folder = installed("verifiers_taskset", tmp_path, "verifiers==0.4.*", "uv")
    # A random model never adds up, so it is rewarded for its letters.
    taskset = (folder / "sums.py").read_text()
    (folder / "sums.py").write_text(
        taskset.replace("str(self.data.total) in trace.last_reply", "trace.last_reply.count('e') + 1")
    )
    (folder / "tasks.jsonl").write_bytes(subprocess.check_output([".venv/bin/python", "play.py", "sums"], cwd=folder))
    for group, completion in first_step(folder, project, tiny, "rollout={prompts: 1, group: 2}"):
        assert "What is" in group.prompt and completion.score.total == completion.text.count("e") + 1


def test_a_server_of_openenv_is_played_and_gives_its_reward(project, inline, tiny, tmp_path):
    folder = installed("openenv_server", tmp_path, "openenv==0.10.*")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [".venv/bin/uvicorn", "server:app", "--fd", str(listener.fileno())]
        with subprocess.Popen(command, cwd=folder, pass_fds=[listener.fileno()]) as server:
            try:
                url = f"ws://127.0.0.1:{listener.getsockname()[1]}/ws"
                played = first_step(folder, project, tiny, f"environment.args.url={url}")
            finally:
                server.kill()
    for group, completion in played:
        is_right = group.prompt[-2] in completion.text
        assert completion.score.total == 1.25 * is_right - 0.25 * completion.episode.turns
