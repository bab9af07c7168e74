import pytest

from grpo.config.user_code import CodeReader
from grpo.data.problems import TRAIN
from grpo.rewards.code import RewardCode
from grpo.rewards.settings import Reward

CHANGED = "project/helpers/grading.py"


@pytest.mark.parametrize(
    ("code", "changed"),
    [
        ("import helpers.grading", CHANGED),
        ("from helpers import grading as g", CHANGED),
        ("def later():\n    from helpers.grading import grade", CHANGED),
        ("import first", CHANGED),
        ("import package", "project/package/inner.py"),
        ("import importlib\nimportlib.import_module('helpers.grading')", CHANGED),
        ("import sys\nsys.path.append('../common')\nimport beside", "common/beside.py"),
        ("import on_the_path", "lib/on_the_path.py"),
    ],
)
def test_a_module_counts_however_it_is_imported_and_others_do_not(tmp_path, code, changed):
    files = {"project/first.py": "import json, numpy, first\nfrom helpers.grading import *", "project/unused.py": ""}
    files |= {"project/package/__init__.py": "from . import inner", "project/rewards.py": code, changed: "x = 1"}

    def fingerprints(edits):
        for name, text in (files | edits).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        reader = CodeReader(tmp_path / "project", (str(tmp_path / "lib"),))
        names = f"{tmp_path}/project/rewards.py:grade", "rewards:grade"
        return {RewardCode.read({TRAIN: [Reward(name=name)]}, reader).fingerprint for name in names}

    before = fingerprints({})
    assert fingerprints({"project/unused.py": "x = 2"}) == before
    assert fingerprints({changed: "x = 2"}).isdisjoint(before)
