"""What every process of a run relies on: its clock, its supervisor and its log."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.source_tree import path_variable
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import without_proxy
from tests.support.project import wait_for

USERS_CODE = """
import asyncio, pathlib, time
HERE = pathlib.Path(__file__).parent

def slow(completion: str = "") -> int:
    (HERE / f"began-{completion}").open("a").write(".")
    while not (HERE / "woken").exists():
        time.sleep(0.02)
    return 1

async def slow_async(completion):
    return await asyncio.to_thread(slow, "async")
"""
OWNER = """
import sys, numpy
from pathlib import Path
from checkpoints.journal.score_log import ScoreLog
from gpu.environments import processes
from gpu.scorers.scorer import Scorer, ToScore
from grpo.config.user_code import CodeReader
from grpo.data.problems import TRAIN, Problem
from grpo.planning.run_clock import RunClock
from grpo.rewards.arguments import Reply, ScoringContext
from grpo.rewards.code import RewardCode
from grpo.rewards.settings import Reward
from grpo.turns.code import EnvironmentCode, TurnCode
from grpo.turns.exchange import ToolCall, UseTools

file, reader, processes._GRACE_SECONDS = sys.argv[1], CodeReader(Path()), 0.5
rewards = [Reward(name=f"{file}:{name}", timeout=5) for name in ("slow", "slow_async")]
scorer = Scorer(RewardCode.read({TRAIN: rewards}, reader), 2)
code = EnvironmentCode((reader.read("tool", "slow", f"{file}:slow", {}),))
episodes = processes.EpisodeProcesses(TurnCode({TRAIN: code}), 5)
group = ToScore("group", Problem("row 1", "?", None, {}), [Reply("reward", numpy.zeros(1, "int32"), False)])
episodes.ask((0, 0), UseTools([ToolCall("slow", {"completion": "tool"})]), 0)
clock = RunClock(6)
score = scorer.score([group], ScoringContext(1, 1, 1), ScoreLog()).scores[0][0].total
print(score, episodes.answers(60, True)[0, 0].observations, clock.seconds_left() > 0)
"""


def test_a_suspension_counts_against_no_reward_no_tool_and_no_run(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_CODE)
    command = [sys.executable, "-P", "-c", OWNER, tmp_path / "mine.py"]
    with subprocess.Popen(command, env=os.environ | path_variable(), stdout=subprocess.PIPE, text=True) as owner:
        wait_for(lambda: len([*tmp_path.glob("began-*")]) == 3 or owner.poll() is not None)
        everyone = [psutil.Process(owner.pid), *psutil.Process(owner.pid).children(recursive=True)]
        for number, seconds in ((signal.SIGSTOP, 7.5), (signal.SIGCONT, 0.3)):
            for process in everyone:
                process.send_signal(number)
            time.sleep(seconds)
        (tmp_path / "woken").touch()
        assert owner.communicate()[0] == "2.0 ['1'] True\n"
    assert [file.read_text() for file in tmp_path.glob("began-*")] == ["."] * 3, "a call was made again"


def test_a_supervisor_leaves_no_zombie_while_its_server_runs(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    script = f"(sleep 0.1 & echo $! > {tmp_path}/orphan); exec sleep 600"
    server = Supervised(["sh", "-c", script], env=os.environ | path_variable(), log=None, scratch=scratch)
    try:
        orphan = int(wait_for(lambda: (tmp_path / "orphan").exists() and (tmp_path / "orphan").read_text()))
        wait_for(lambda: not psutil.pid_exists(orphan), 10)
        assert server.is_running()
    finally:
        server.close()


FULL_LOG = """
import pickle, sys
from pathlib import Path
from checkpoints.files import writing_to
from gpu.cluster.actor import WorkerActor
from gpu.cluster.messages import Spawn

class Saver:
    def save(self):
        print("saving")
        with writing_to(Path("checkpoint")), open("/dev/full", "w") as file:
            file.write("weights")

actor = WorkerActor()
actor.set_up(pickle.dumps(Spawn("trainer", None, Path("/dev/full"), Path.cwd(), {})))
actor.call(pickle.dumps(("__init__", [Saver])))
Path("result").write_text(repr(pickle.loads(actor.call(pickle.dumps(("save", []))))))
"""


def test_a_worker_whose_log_is_on_the_full_disk_still_names_that_disk(tmp_path):
    subprocess.run([sys.executable, "-P", "-c", FULL_LOG], env=os.environ | path_variable(), cwd=tmp_path, check=True)
    assert (tmp_path / "result").read_text().startswith("StorageFailed('The disk is full")


@pytest.mark.parametrize(("given", "kept"), [("*", "*"), ("", "127.0.0.1"), ("a.b,127.0.0.1", "a.b,127.0.0.1")])
def test_no_proxy_keeps_its_meaning(given, kept):
    assert without_proxy({"NO_PROXY": given}) == {"no_proxy": kept, "NO_PROXY": kept}
