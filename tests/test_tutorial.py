"""Follows docs/tutorial.md: writes the files that it shows, and runs its commands."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import grpoflow
from tests.support.needs import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.long]


def test_the_tutorial_ends_with_a_model_that_answers_and_stops(tmp_path):
    after_installing = (REPOSITORY / "docs" / "tutorial.md").read_text().partition("## 2.")[2]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", after_installing, re.DOTALL):
        if language == "sh":
            shown = subprocess.check_output(["sh", "-ec", block], cwd=tmp_path, env=env, text=True)
            print(shown)
        elif language != "text":
            (tmp_path / block.split()[1]).write_text(block)
    metrics = grpoflow.open(tmp_path / "runs" / "parcels").metrics.to_pylist()
    assert metrics[-1]["eval/reward"] > max(0.8, metrics[0]["eval/reward"] + 0.3)
    assert metrics[-1]["truncated"] < 0.1
    assert ("Oslo" in shown, "Lima" in shown) == (True, False)
