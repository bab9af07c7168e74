"""What a program in the sandbox can and cannot do, in the real bubblewrap."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from grpo.errors import SandboxUnavailable
from grpo.rewards.built_in import code
from grpo.sandbox.process import Limits
from grpo.sandbox.programs import require_sandbox, run
from tests.support.needs import REPOSITORY, require_program
from tests.support.project import wait_for

DOUBLE, ROW = "def double(x): return 2 * x\n", {"test_list": ["assert double(2) == 4"]}


@pytest.fixture(autouse=True)
def _bubblewrap():
    require_program("bwrap")


def sandboxed(below=None):
    processes = (below or psutil.Process()).children(recursive=True)
    return [p for p in processes if p.status() != psutil.STATUS_ZOMBIE and "inside.start" in " ".join(p.cmdline())]


def test_programs_that_abuse_the_machine_score_0_and_leave_nothing_while_right_ones_score_1(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(str(tmp_path / "socket"))
        local.listen()
        abuses = [
            "while True: pass",
            "import signal, time\nfor n in (14, 15, 24): signal.signal(n, signal.SIG_IGN)\ntime.sleep(600)",
            "import os, signal\nos.kill(0, signal.SIGSTOP)\nwhile True: pass",
            "import os\nfor _ in range(8): os.fork()",
            "import subprocess, sys\nsubprocess.Popen([sys.executable, '-c', 'while 1: pass'], start_new_session=True)",
            "import threading as t, time\nt.stack_size(2**16)\n"
            "for _ in range(500): t.Thread(target=time.sleep, args=[2]).start()\ntime.sleep(1)",
            "held = [bytearray(2**24) for _ in range(32)]",
            "import os\nos.memfd_create('more')",
            "for n in range(100): open(f'{n}', 'wb').write(bytes(2**20))",
            "import time\nfor n in range(15_000): open(f'{n}', 'w').close()\ntime.sleep(1)",
            "import sys\nfor _ in range(20): print('x' * 2**20, file=sys.stderr)",
            f"import socket\nsocket.create_connection({server.getsockname()})",
            f"import socket\nsocket.socket(socket.AF_UNIX).connect({local.getsockname()!r})",
            f"open({str(tmp_path / 'left')!r}, 'w')",
        ]
        reward = code(seconds=0.7, megabytes=256)
        with ThreadPoolExecutor(6) as pool:
            programs = [program + "\n" + DOUBLE for abuse in abuses for program in (abuse, "")]
            scores = [*pool.map(lambda program: reward(program, **ROW)["score"], programs)]
        assert dict(zip(abuses, scores[::2], strict=True)) == dict.fromkeys(abuses, 0)
        assert set(scores[1::2]) == {1}
        for listener in (server, local):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
    assert not sandboxed() and [file.name for file in tmp_path.iterdir()] == ["socket"]


def test_a_program_sees_its_packages_and_nothing_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("OWN_KEY", "hidden")
    (tmp_path / "run.json").touch()
    places = [tmp_path / "run.json", REPOSITORY / "README.md", "/proc/self", "/etc/passwd"]
    result = run(
        f"import os, numpy, tempfile\nprint('OWN_KEY' in os.environ, [*map(os.path.exists, {[*map(str, places)]})])\n"
        "print([os.access(p, os.W_OK) for p in ('/', '/usr/lib', '/dev', numpy.__file__, tempfile.gettempdir())])\n"
        "open('own', 'w').close()"
    )
    assert result.stdout == f"False {[False] * 4}\n{[False] * 4 + [True]}\n", result.stderr
    assert run("import os; print(os.path.exists('own'))").stdout == "False\n"


def test_what_contest_programs_do_works_and_repeats():
    source = """
import asyncio, random, sys, threading
threading.stack_size(2**28)
thread = threading.Thread(target=lambda: print(sum(map(int, open(0).read().split())), random.random(), {*"abcde"}))
thread.start()
thread.join()
asyncio.run(asyncio.sleep(0))
if __name__ == "__main__":
    print("é", len(str(10**5000)))
    exit()
"""
    first = run(source, "1 2\n" * 100_000)
    assert (first.status, first.stdout[:7], first.stdout[-7:]) == (0, "300000 ", "é 5001\n"), first.stderr
    assert run(source, "1 2\n" * 100_000) == first


def test_a_result_names_the_error_or_the_limit():
    failed = run("x = 1\nx / 0")
    assert failed.status == 1 and failed.stderr.startswith('  File "program.py", line 2') and "Zero" in failed.stderr
    assert run("while True: print('x' * 9999)").limit == "output"
    assert run("while True: pass", limits=Limits(seconds=0.2)).limit == "time"
    assert run("6 * 7", echoes=True).stdout == "42\n" and run("6 * 7").stdout == ""


def test_a_kill_from_outside_does_not_change_the_result():
    def kill():
        wait_for(lambda: len(sandboxed()) == 2)
        sandboxed()[-1].kill()

    (killer := threading.Thread(target=kill)).start()
    assert run("import time; time.sleep(1); print('done')").stdout == "done\n"
    killer.join()


def test_a_program_ends_with_the_process_that_started_it():
    program = "import ctypes, time; ctypes.CDLL(None).prctl(1, 0); print(flush=True); time.sleep(600)"
    caller = [sys.executable, "-c", f"import grpoflow; grpoflow.sandbox.run({program!r}, seconds=100)"]
    with subprocess.Popen(caller, cwd=REPOSITORY) as process:
        wait_for(lambda: len(sandboxed(psutil.Process(process.pid))) == 2)
        started = sandboxed(psutil.Process(process.pid))
        wait_for(lambda: Path(f"/proc/{started[-1].pid}/fd/1").stat().st_size)
        os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in started))


@pytest.mark.parametrize("bwrap", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
def test_without_a_sandbox_nothing_runs_unless_the_user_says_so(monkeypatch, tmp_path, bwrap):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bwrap:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{bwrap}")
        (tmp_path / "bwrap").chmod(0o755)
    require_sandbox.cache_clear()
    with pytest.raises(SandboxUnavailable, match=("No permissions" if bwrap else "no `bwrap`") + ".*apt-get install"):
        code()
    monkeypatch.setenv("GRPOFLOW_SANDBOX", "off")
    assert [code(seconds=0.3)(start + DOUBLE, **ROW)["score"] for start in ("", "while True: pass\n")] == [1, 0]
    require_sandbox.cache_clear()
