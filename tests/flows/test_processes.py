"""The command, on real Ray."""

import ipaddress
import os
import pty
import re
import signal
import subprocess
import time
from contextlib import closing, suppress

import httpx
import psutil
import pytest

from flows.password import new_password
from flows.prefect_server import PrefectServer
from gpu.processes.variables import child_environment
from tests.support.needs import gsm8k_folder, require_program, unshared
from tests.support.project import GRPOFLOW, Project, wait_for
from tests.support.vllm_cpu import ENGINE_ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.ray]

# From step 3 on, it waits for as long as the file `hold` is there.
HOLDING_REWARD = """
import json, pathlib, time
def letters(completion):
    while pathlib.Path("hold").exists() and json.loads(pathlib.Path("run/run.json").read_text())["step"] >= 2:
        pathlib.Path("holding").touch()
        time.sleep(0.05)
    return len(completion)
"""


def require_only_progress(shown):
    """The command has said what it does before the first step, and no library's output is among its lines."""
    start = r"Run folder: .*\nChecking the recipe.*\nStarting the workers.\n"
    rest = r"(Loading the model|Evaluating the model|Training has begun|step \d/4  |Finished|Model|Report).*\n"
    assert re.fullmatch(f"{start}({rest})+", shown), shown


def start_and_hold(project, *overrides, prefix=()):
    project.write_reward(HOLDING_REWARD)
    (project.path / "hold").touch()
    (project.path / "holding").unlink(missing_ok=True)
    process = project.start("run", "recipe.yaml", *overrides, prefix=prefix)
    wait_for(lambda: (project.path / "holding").exists() or process.poll() is not None)
    assert process.poll() is None, project.output
    return process


@pytest.mark.long
def test_every_way_to_stop_a_run_releases_everything_and_leaves_it_resumable(served):
    for stop in (signal.SIGINT, signal.SIGHUP):
        process = start_and_hold(served)
        os.killpg(process.pid, stop)
        assert process.wait(30) == 1
        assert "Traceback" not in served.output
        assert (served.folder.require_record().state, served.processes()) == ("cancelled", [])

    process = start_and_hold(served, prefix=["nohup"])
    os.killpg(process.pid, signal.SIGHUP)
    assert psutil.Process(served.worker("trainer").pid).nice() == psutil.Process().nice()
    assert {worker.role for worker in served.folder.require_record().workers} == {"trainer", "generator", "scorer"}
    assert "Another process is using the run folder" in served.command("run", "recipe.yaml", status=2)
    os.kill(served.worker("trainer").pid, signal.SIGSTOP)
    process.kill()
    process.wait()
    served.require_no_processes(seconds=10)
    assert "its process is gone" in served.command("status", "run")

    (served.path / "hold").unlink()
    assert "Finished 4 steps" in served.command("run", "recipe.yaml")


@pytest.fixture
def own_server(project):
    """One that a test can take away, as it cannot the shared one."""
    env = child_environment() | {"PREFECT_HOME": str(project.path / "server"), "PREFECT_SERVER_UI_ENABLED": "false"}
    server = PrefectServer(env, project.path / "server.log", password := new_password())
    with closing(server.process):
        server.wait_until_ready()
        project.env |= {"PREFECT_API_URL": server.api_url, "PREFECT_API_AUTH_STRING": password}
        yield server.process


@pytest.mark.long
def test_a_frozen_or_dead_server_holds_up_neither_a_stop_nor_the_run(project, own_server):
    process = start_and_hold(project)
    everyone = psutil.Process(own_server._supervisor.pid).children(recursive=True)
    for one in everyone:
        one.suspend()
    process.terminate()
    assert (process.wait(30), project.folder.require_record().state, project.processes()) == (1, "cancelled", [])
    assert "Traceback" not in project.output
    for one in everyone:
        one.resume()

    process = start_and_hold(project)
    own_server.close()
    (project.path / "hold").unlink()
    assert (process.wait(120), project.processes()) == (0, []), project.output
    assert "The Prefect server did not answer from step" in project.output and "Finished 4 steps" in project.output
    assert "Traceback" not in project.output


@pytest.mark.long
def test_the_worker_outlasts_more_failed_polls_than_prefects_own(project, own_server):
    project.env |= {"PREFECT_WORKER_QUERY_SECONDS": "0.05", "PREFECT_CLIENT_MAX_RETRIES": "0"}
    worker = project.start("worker")
    wait_for(lambda: "started!" in project.output or worker.poll() is not None)
    own_server.close()
    wait_for(lambda: project.output.count("is asked again") > 30 or worker.poll() is not None)
    assert worker.poll() is None, project.output
    worker.kill()
    worker.wait()


@pytest.mark.long
def test_an_embedded_server_that_is_killed_or_frozen_is_started_again(project):
    def server():
        return next((one for one in project.processes() if "uvicorn" in one.info["cmdline"]), None)

    process = start_and_hold(project)
    for fault in (signal.SIGKILL, signal.SIGSTOP):
        earlier = wait_for(server)
        port = next(own.laddr.port for own in earlier.net_connections() if own.status == "LISTEN")
        earlier.send_signal(fault)
        assert httpx.get(f"http://127.0.0.1:{port}/api/health", trust_env=False, timeout=120).is_success
        assert server().pid != earlier.pid
        time.sleep(3)  # Until its watchdog has heard from it too.
    (project.path / "hold").unlink()
    assert (process.wait(120), project.processes()) == (0, []), project.output
    assert "Finished in state Completed" in (project.folder.logs / "flow.log").read_text()


@pytest.mark.long
def test_an_ordinary_user_with_a_read_only_home_and_little_shared_memory_finishes(project):
    """With a real refit, whose bucket is a mapped file, and an embedded server."""
    for name in ("home", "tmp"):
        (project.path / name).mkdir()
    script = (
        "mount -t tmpfs -o ro tmpfs home && mount -t tmpfs -o size=64m tmpfs /dev/shm && "
        "mount -t tmpfs -o size=64m tmpfs tmp && "
        'HOME=$PWD/home TMPDIR=$PWD/tmp exec unshare --map-user=4242 --map-group=4242 "$@"'
    )
    project.env = {name: value for name, value in project.env.items() if not name.startswith(("PREFECT_", "HF_HOME"))}
    prefix = [*unshared("--mount"), "sh", "-c", script, "sh"]
    shown = project.command("run", "recipe.yaml", "trainer.workers=2", prefix=prefix)
    require_only_progress(shown)


@pytest.mark.long
def test_a_call_that_never_returns_is_ended_by_its_time_limit(served):
    served.write_reward("def letters(completion):\n    print('still thinking')\n    while True: pass")
    shown = served.command("run", "recipe.yaml", "recovery.timeouts.score=1", status=1)
    assert "scorer-0-attempt-2 did not finish within its time limit of 1 s" in shown
    assert re.search(r"first worker to fail was scorer 0 on .*attempt-1\.log:\n  still thinking", shown)


@pytest.mark.long
def test_two_runs_at_once_with_embedded_servers_and_the_users_own_modules_in_the_way(project, tiny, tmp_path_factory):
    other = Project(tmp_path_factory.mktemp("other"), tiny())
    project.add_modules_named_like_ours()
    ours, theirs = pty.openpty()
    env = other.env | {"TERM": "xterm", "COLUMNS": "100"}
    on_terminal = subprocess.Popen(
        [GRPOFLOW, "run", "recipe.yaml"], cwd=other.path, env=env, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    piped, screen = project.start("run", "recipe.yaml", "cluster.scorers=3"), b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            screen += chunk
    assert (piped.wait(), on_terminal.wait()) == (0, 0), project.output + screen.decode()
    assert (project.processes(), other.processes()) == ([], [])
    assert project.weights() == other.weights()
    assert re.search(r"━.*4/4.*reward \d\.\d{3}", screen.decode())
    require_only_progress(project.output)
    assert "Task run 'train step 1'" in (project.folder.logs / "flow.log").read_text()


def test_with_only_loopback_a_vllm_run_finishes_and_tries_no_other_address(project, vllm_on_cpu):
    home, trace = project.path / "home", project.path / "trace"
    home.mkdir()
    quieting = ("RAY_", "VLLM_", "PREFECT_", "HF_", "DO_NOT_TRACK", "GLOO_", "NCCL_")
    plugin = {name: value for name, value in vllm_on_cpu.items() if name not in ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME")}
    project.env = {k: v for k, v in project.env.items() if not k.startswith(quieting)} | plugin | {"HOME": str(home)}
    isolated = [*unshared("--net"), "sh", "-c", f'{require_program("ip")} link set lo up && exec "$@"', "sh"]
    traced = [
        require_program("strace"),
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        trace,
        "-e",
        "trace=connect,bind,listen,sendto",
        "-s0",
    ]
    project.command("run", "recipe.yaml", "generator.backend=vllm", ENGINE_ON_CPU, prefix=[*isolated, *traced])

    assert all(line["logprob_error"] < 1.001 for line in project.learning()[1:])
    used, bound = set(), {}
    for process, call, descriptor, rest in re.findall(r"^(\d+) +(\w+)\((\d+)(.*)", trace.read_text(), re.MULTILINE):
        address = re.search(r'port=htons\((\d+)\).*?"([0-9a-f.:]+)"', rest)
        if call == "bind":  # Libraries also bind only to find a free port.
            bound[process, descriptor] = address
        elif address := bound.get((process, descriptor)) if call == "listen" else address:
            used.add((call, ipaddress.ip_address(address[2].removeprefix("::ffff:")).is_loopback, address[1] == "53"))
    assert used == {("connect", True, False), ("listen", True, False)}
    assert not (home / "ray_bootstrap_config.yaml").exists()


@pytest.mark.parametrize("generator", ["torch", "vllm"])
@pytest.mark.long
def test_gsm8k_trains_with_the_math_reward(served, request, generator):
    data = gsm8k_folder()
    settings = [f"data.train={data}/train.jsonl", "data.eval=null", "rewards=[math]", f"generator.backend={generator}"]
    if generator == "vllm":
        served.env |= request.getfixturevalue("vllm_on_cpu")
        settings.append(ENGINE_ON_CPU)
    served.command("run", "recipe.yaml", *settings, "steps=2", "rollout.temperature=0.6")
    assert [line["logprob_error"] < 1.001 and 0 <= line["reward/math"] <= 1 for line in served.learning()] == [True] * 2


@pytest.mark.long
def test_a_right_answer_scores_one_in_a_worker(served):
    served.write_rows("train.jsonl", [{"prompt": "Half?", "answer": "0.5"}])
    served.write_reward(
        "from grpo.rewards.built_in import math\ndef letters(completion, answer): return math('1/2', answer)"
    )
    served.command("run", "recipe.yaml", "steps=1", "data.eval=null", "publish.enabled=false")
    assert served.learning()[0]["reward/mean"] == 1


def test_the_publish_command_rides_out_faults_of_the_hub_and_names_a_broken_model(served, tiny, hub):
    served.env |= hub.env
    hub.faults += [("whoami", 503), ("/commit/", "cut")]
    shown = served.command("publish", tiny(), "--to", "hf://team/model", "--dtype", "bfloat16")
    assert shown == f"Published the model to hf://team/model, commit {hub.head()}\n"
    assert (hub.faults, hub.commits) == ([], ["team/model"])
    (served.path / "config.json").write_bytes((tiny() / "config.json").read_bytes())
    assert "has no weights" in served.command("publish", ".", "--to", "hf://team/other", status=1)


@pytest.mark.long
def test_a_disk_that_fills_up_is_named_and_harms_nothing(served):
    served.write_reward(
        "import os, shutil\n"
        "def letters(completion):\n"
        "    if os.path.exists('disk/run/checkpoints/step-000002') and not os.path.exists('disk/ballast'):\n"
        "        open('disk/ballast', 'wb').write(bytes(shutil.disk_usage('disk').free - 500_000))\n"
        "    return len(completion)"
    )
    script = (
        'mkdir disk && mount -t tmpfs -o size=8m tmpfs disk && { "$@"; status=$?; } && cp -r disk/run . && exit $status'
    )
    prefix = [*unshared("--mount"), "sh", "-c", script, "sh"]
    shown = served.command(
        "run", "recipe.yaml", "output=disk/run", "steps=40", "checkpoint.keep=1", status=1, prefix=prefix
    )
    assert "The disk is full (No space left on device)" in shown
    assert "Traceback" not in shown and "has died" not in shown
    assert "is whole" in served.command("verify", "run")
    assert not list(served.folder.checkpoints.folder.glob(".*"))
