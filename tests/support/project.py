"""A user's folder: recipe, data and reward file for a tiny model."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.source_tree import COMMAND, path_variable
from checkpoints.run_folder import RunFolder

# The installed script. A project does without it.
GRPOFLOW = str(Path(sys.executable).with_name("grpoflow"))
REWARD = """
def letters(completion, **row):
    return sum(c.isalpha() for c in completion) / 8
"""
RECIPE = """
model: {{name: {model}, dtype: float32}}
data: {{train: train.jsonl, eval: eval.jsonl}}
rewards: [rewards.py:letters]
output: run
steps: 4
rollout: {{prompts: 3, group: 4, max_new_tokens: 8}}
optimizer: {{lr: 1e-3}}
cluster: {{scorers: 1}}
checkpoint: {{every: 2}}
evaluate: {{every: 2}}
recovery: {{backoff_seconds: 0}}
"""


class Project:
    def __init__(self, path, model):
        self.path, self.recipe = path, path / "recipe.yaml"
        self.folder = RunFolder(path / "run")
        self.recipe.write_text(RECIPE.format(model=model))
        self.write_reward(REWARD)
        # Five rows for three prompts a step, so that epochs end inside steps.
        self.write_rows("train.jsonl", [{"prompt": f"Say something about {n}.", "n": n} for n in range(5)])
        self.write_rows("eval.jsonl", [{"prompt": f"And about {n}?", "n": n} for n in range(100, 103)])
        self.program = None
        """A program to start in place of this tree's command."""
        self._mark = uuid.uuid4().hex
        self.env = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1", "TEST_PROJECT": self._mark}
        self.env |= path_variable()

    def write_reward(self, code):
        (self.path / "rewards.py").write_text(code)

    def write_rows(self, name, rows):
        (self.path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def add_modules_named_like_ours(self):
        for name in ("tasks.py", "gpu.py", "grpo.py", "flows/__init__.py", "checkpoints/__init__.py"):
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_text("raise SystemExit('the wrong module')")

    def flow(self, *overrides, output="run"):
        """Runs the flow in this process."""
        from flows.training import grpo

        return grpo(str(self.recipe), [f"output={self.path / output}", *overrides])

    def start(self, *arguments, prefix=()):
        """Starts the command as a user would. Its output goes to a file, which cannot fill up as a pipe does."""
        with (self.path / "output.txt").open("w") as output:
            command = [*prefix, *([self.program] if self.program else COMMAND), *map(str, arguments)]
            return subprocess.Popen(
                command, cwd=self.path, env=self.env, stdout=output, stderr=output, start_new_session=True
            )

    def command(self, *arguments, status=0, prefix=()):
        assert self.start(*arguments, prefix=prefix).wait() == status, self.output
        return self.output

    @property
    def output(self):
        return (self.path / "output.txt").read_text()

    def processes(self):
        """All that this project's commands have started, however far they have detached."""
        found = []
        for process in psutil.process_iter(["cmdline"]):
            # Not `environ`, which finds nothing once Ray has overwritten the first variables with a process's title.
            with suppress(OSError):
                if self._mark.encode() in Path(f"/proc/{process.pid}/environ").read_bytes():
                    found.append(process)
        return found

    def require_no_processes(self, seconds=0):
        try:
            deadline = time.monotonic() + seconds
            while (left := self.processes()) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not left, [process.info["cmdline"] for process in left]
        finally:
            for process in self.processes():
                with suppress(psutil.Error):
                    process.kill()

    def step(self):
        record = self.folder.read_record()
        return record.step if record else 0

    def worker(self, role):
        return next(worker for worker in self.folder.require_record().workers if worker.role == role)

    def weights(self, output="run"):
        return (self.path / output / "model" / "model.safetensors").read_bytes()

    def learning(self, output="run"):
        """metrics.jsonl without the timings."""
        lines = RunFolder(self.path / output).metrics.read()
        return [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]

    def events(self, kind):
        return [event for event in self.folder.events.read() if event["event"] == kind]


def wait_for(condition, seconds=180, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(pause)
    return result
