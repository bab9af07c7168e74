"""The runner behind `make gpu-check`, and the command in a tree that is not installed."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check import parts
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.runner import Part, Runner
from tests.support.needs import REPOSITORY
from tests.support.vllm_cpu import plugin_environment

MACHINE = {"card": "a card", "boot": "one", "rehearsal": False}
TESTS = """
import os, time, pytest

@pytest.mark.parametrize("case", [1, 2])
def test_passes(case): open(os.environ["RAN"], "a").write(str(case))
def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_fails(): assert os.path.exists(os.environ["RAN"] + "-mended"), "not mended"
def test_skips(): pytest.skip("needs more")
"""


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results", MACHINE)


def runner(results, budget=600, only=()):
    env = os.environ | {"PYTHONPATH": str(REPOSITORY), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Runner(results, results.folder.parent, budget, env | {"RAN": str(results.folder / "ran")}, only)


def statuses(results):
    return {name.rpartition("::")[2]: result["status"] for name, result in results.latest().items()}


@pytest.mark.parametrize(("budget", "limit", "status"), [(600, 1.5, "fail"), (1.5, 600, "wait")])
def test_a_part_ends_with_all_its_processes_and_fails_only_at_its_own_limit(results, tmp_path, budget, limit, status):
    logs = "mkdir -p run/logs tmp/test0; (seq 9999; echo stuck here) > run/logs/a.log; echo and here > tmp/test0/b.log"
    command = ["sh", "-c", f"{logs}; (setsid sleep 600 & echo $! > {tmp_path}/pid); sleep 600"]
    runner(results, budget).run(Part("slow", command, limit))
    assert results.status("slow") == status
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    kept = results.log.read_text()
    assert all(text in kept for text in ("run/logs/a.log", "stuck here", "and here")) and len(kept) < 9000


@pytest.mark.parametrize(("earlier", "status"), [([], "fail"), (["doctor"], "wait")])
def test_a_test_that_outlasts_a_whole_call_fails(results, monkeypatch, earlier, status):
    hang = ["sh", "-c", "printf a.py::test_long > ../running; sleep 600"]
    monkeypatch.setattr("benchmarks.gpu_check.runner.python_module", lambda _: hang)
    call = runner(results, budget=2.5)
    monkeypatch.setattr(call, "has_time_for", lambda _: True)
    for name in earlier:
        call.run(Part(name, ["true"], 60))
    call.run_tests([], {"": 600})
    assert results.status("a.py::test_long") == status


def test_the_doctor_has_time_to_report_a_hang_and_its_lines_are_kept(monkeypatch, capsys):
    def doctor(script):
        monkeypatch.setattr(parts, "COMMAND", ["sh", "-c", f'echo "$@"; echo "PASS  disk  1.0 s  Fine."; {script}'])
        return parts.Parts(Path(), True).doctor()[0]

    assert doctor("echo 'SKIP  shared memory    0.0 s  No.'") == "1 checks passed. Left out: shared memory."
    with pytest.raises(AssertionError, match=r"refit .* Too slow"):
        doctor("echo 'FAIL  refit  200.0 s  Too slow.'; exit 1")
    capsys.readouterr()
    with pytest.raises(AssertionError, match="broke off"):
        doctor("kill -9 $$")
    assert capsys.readouterr().out == f"--time-limit={parts.DOCTOR_CHECK_SECONDS}\nPASS  disk  1.0 s  Fine.\n"
    assert gpu_check.SECONDS["doctor"][0] >= 300 + parts.DOCTOR_CHECK_SECONDS


def test_a_missing_module_fails_only_the_parts_that_need_it(results, monkeypatch):
    gpu_check.queue(results, again=None)
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None if name == "liger_kernel" else name)
        gpu_check.fail_for_missing_modules(results, only=[])
    failed = {name: result["detail"] for name, result in results.latest().items() if result["status"] == "fail"}
    assert {*failed} == {"gpu/trl", "gpu-long-prompts/trl"}
    assert "liger_kernel" in failed["gpu/trl"] and "make dev-benchmark" in failed["gpu/trl"]


def test_the_cpu_plugin_keeps_the_inherited_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/site")
    assert plugin_environment(tmp_path)["PYTHONPATH"].split(os.pathsep) == [str(tmp_path), str(REPOSITORY), "/site"]


@pytest.mark.slow
def test_each_test_is_recorded_whatever_the_others_do_and_runs_once(results, tmp_path):
    (suite := tmp_path / "suite").mkdir()
    (suite / "test_some.py").write_text(TESTS)
    (suite / "test_broken.py").write_text("import no_such_module")
    limits = {"hangs": 1, "": 60}
    arguments = ["--continue-on-collection-errors", f"--rootdir={suite}", str(suite)]
    runner(results, only=["[1]"]).run_tests(arguments, limits)
    assert [*statuses(results).values()].count("wait") == 5
    runner(results).run_tests(arguments, limits)
    assert statuses(results) == {
        **dict.fromkeys(("tests", "test_passes[1]", "test_passes[2]"), "pass"),
        **dict.fromkeys(("test_crashes", "test_hangs", "test_fails", "test_broken.py"), "fail"),
        "test_skips": "skip",
    }
    summary = (results.folder / "summary.txt").read_text()
    assert all(text in summary for text in ("On a card: 3 passed", "limit of 1 s", "not mended", "needs more"))
    (results.folder / "ran-mended").touch()
    gpu_check.queue(results, again=["fails"])
    runner(results).run_tests(arguments, limits)
    assert (statuses(results)["test_fails"], (results.folder / "ran").read_text()) == ("pass", "12")


def test_a_missed_goal_fails_and_only_what_failed_is_done_again(results):
    gpu_check.queue(results, again=None)
    for name, seconds in {"gpu/grpoflow": 1, "gpu/trl": 2, "gpu-long-prompts/grpoflow": 1}.items():
        results.add(name, "pass", step_seconds=seconds)
    results.add("gpu-long-prompts/trl", "pass", step_seconds=3)
    with (results.folder / "results.jsonl").open("a") as file:
        file.write('{"name": "cut off by a kill')
    results.add("doctor", "fail")
    results.add("gsm8k", "pass")
    gpu_check.judge_goals(results)
    assert (results.status("gpu/goal"), results.status("gpu-long-prompts/goal")) == ("pass", "fail")
    gpu_check.queue(results, again=[])
    waiting = {name for name, status in statuses(results).items() if status == "wait"}
    assert waiting == {"doctor", "gpu-long-prompts/grpoflow", "gpu-long-prompts/goal", "tests"}
    fresh = Results(results.folder, MACHINE | {"boot": "two"})
    fresh.add("gpu-long-prompts/grpoflow", "pass", step_seconds=0.1)
    gpu_check.judge_goals(fresh)
    assert [fresh.status(f"gpu-long-prompts/{part}") for part in ("grpoflow", "trl", "goal")] == [
        "pass",
        "wait",
        "wait",
    ]
    fresh.add("gpu-long-prompts/trl", "pass", step_seconds=0.3)
    gpu_check.judge_goals(fresh)
    assert fresh.status("gpu-long-prompts/goal") == "fail"


@pytest.mark.parametrize("flags", [[], ["-P"]])
def test_a_tree_that_is_not_installed_has_a_version_and_its_children_find_it(tmp_path, flags):
    (site := tmp_path / "site").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if "grpoflow" not in package.name:
            (site / package.name).symlink_to(package)
    child = "from checkpoints.versions import library_versions; print(library_versions()['grpoflow'])"
    (site / "sitecustomize.py").write_text(
        "import atexit, subprocess, sys\n"
        f"atexit.register(subprocess.run, [sys.executable, '-S', '-P', '-c', {child!r}], cwd='/')"
    )
    code = "import runpy, sitecustomize; runpy.run_module('flows', run_name='__main__')"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *(["."] if flags else [])])}
    shown = subprocess.check_output([sys.executable, "-S", *flags, "-c", code, "--version"], env=env, cwd=REPOSITORY)
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert sorted(shown.decode().split()) == [version, version, "grpoflow"]


@pytest.mark.slow
def test_the_vllm_of_trl_does_without_flashinfer():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")
    code = (
        "from benchmarks.vllm_defaults import use_our_vllm_defaults; use_our_vllm_defaults()\n"
        "import importlib.util, vllm.envs\n"
        "assert importlib.util.find_spec('flashinfer') is None and not vllm.envs.VLLM_USE_FLASHINFER_SAMPLER"
    )
    subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY, check=True)


@pytest.mark.slow
@pytest.mark.ray
@pytest.mark.long
def test_the_rehearsal_passes(tmp_path, monkeypatch):
    for name, modules in gpu_check.MODULES.items():  # `make dev` leaves Liger out, and only a GPU uses it.
        monkeypatch.setitem(gpu_check.MODULES, name, [module for module in modules if module != "liger_kernel"])
    options = ["--rehearse", "--seconds=850", f"--results={tmp_path}", f"--scratch={tmp_path / 'scratch'}"]
    assert gpu_check.main(options) == 0, (tmp_path / "summary.txt").read_text()
