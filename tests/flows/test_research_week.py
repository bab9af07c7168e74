"""The example that goes from evaluation to pass@k, and distillation, with the real SmolLM2."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import grpoflow
from tests.support.needs import REPOSITORY

pytestmark = [pytest.mark.long, pytest.mark.ray, pytest.mark.timeout(3600)]


def test_the_example_raises_each_sets_held_out_reward(tmp_path):
    example = shutil.copytree(REPOSITORY / "examples" / "research_week", tmp_path / "example")
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run([example / "run.sh"], cwd=tmp_path, env=env, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0 and done.stdout.count("pass@8") == 2, done.stderr
    base, mixed = (grpoflow.open(tmp_path / "runs" / name).metrics for name in ("base", "mixed"))
    for key in ("eval/ages/reward", "eval/cities/reward"):
        warmed_up, *_, last = mixed[key].drop_null().to_pylist()
        assert base[key][0].as_py() < warmed_up < last - 0.15


def test_the_quickstart_learns_to_answer_and_stop_and_teaches_that_to_another_model_without_a_reward(tmp_path):
    small = {"checkpoint.every": 32, "checkpoint.drop_after_publish": True}
    teacher = grpoflow.train("quickstart", small | {"output": tmp_path / "teacher"})
    cut_off = teacher.metrics["truncated"].drop_null().to_pylist()
    assert cut_off[0] > 0.5 and cut_off[-1] < 0.1 and teacher.metrics["eval/reward"][-1].as_py() > 0.9
    assert "nothing to learn from" not in (tmp_path / "teacher" / "events.jsonl").read_text()
    judged = {"name": "ages", "source": "builtin:ages/eval", "rewards": [{"name": "number", "args": {"pick": "first"}}]}
    settings = {"algorithm.name": "distill", "teacher.name": teacher.model, "rewards": [], "data.eval": [judged]}
    student = grpoflow.train("quickstart", small | settings | {"rollout.group": 2, "output": tmp_path / "student"})
    before, after = student.metrics["eval/reward"].drop_null().to_pylist()
    print(f"From {before} to {after}. The teacher: {teacher.metrics['eval/reward'].drop_null().to_pylist()}")
    assert student.metrics["reward/mean"].null_count == len(student.metrics) and before < 0.3 < 0.8 < after
