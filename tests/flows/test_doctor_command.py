"""`grpoflow doctor` as a user runs it: on this machine, on a cluster, and on a card."""

import json
import os
import re
import shutil
import signal

import pytest

from tests.support.network import private_network
from tests.support.old_driver import old_driver
from tests.support.project import wait_for
from tests.support.ray_nodes import HEAD, RayNodes
from tests.support.slurm import running_slurm

pytestmark = pytest.mark.slow

# Neither can be fetched, and the doctor must not try.
UNREACHABLE = ("model.name=nobody/nothing", "data={train: absent.jsonl, eval: null}")
TWO_NODES = (*UNREACHABLE, "trainer.workers=2", "generator.workers=1")
NAMES = "reservation,driver,compiler,disk,shared memory,collectives,gradient,checkpoint,refit".split(",")  # noqa: SIM905
ON_A_CPU = dict.fromkeys(NAMES, "pass") | {"driver": "skip", "compiler": "skip"}


@pytest.fixture
def untouched(project):
    """A project in which the doctor leaves no file and no process."""
    before = {*project.path.rglob("*"), project.path / "output.txt"}
    yield project
    project.require_no_processes(seconds=30)
    assert set(project.path.rglob("*")) == before


def checks(project, *arguments, status=0, prefix=()):
    report = json.loads(project.command("doctor", "--json", *arguments, status=status, prefix=prefix))
    assert report["ok"] == (status == 0)
    return {check["name"]: check for check in report["checks"]}


def statuses(found):
    return {name: check["status"] for name, check in found.items()}


def lines(shown):
    return {name: word.lower() for word, name in re.findall(r"^(PASS|FAIL|SKIP)  (\w+(?: \w+)?) ", shown, re.MULTILINE)}


@pytest.mark.ray
@pytest.mark.long
def test_it_passes_on_this_cpu_and_says_what_it_left_out(untouched):
    shown = untouched.command("doctor")
    assert lines(shown) == ON_A_CPU and len(shown.splitlines()) == len(NAMES) + 1
    for expected in (
        "CUDA_VISIBLE_DEVICES hides",
        "Left out: flex attention",
        "Left out: vLLM",
        "B/s of bus bandwidth",
    ):
        assert expected in shown
    assert "refits through shared memory" in shown


def test_an_old_driver_and_a_missing_compiler_fail_with_their_remedies(untouched, tmp_path_factory):
    untouched.env |= old_driver(tmp_path_factory.mktemp("driver")) | {"CC": "/absent/gcc"}
    found = checks(untouched, "recipe.yaml", *UNREACHABLE, status=1)
    failed, passed = ("reservation", "driver", "compiler"), ("disk", "shared memory")
    assert statuses(found) == dict.fromkeys(NAMES, "skip") | dict.fromkeys(failed, "fail") | dict.fromkeys(
        passed, "pass"
    )
    assert "too old" in found["driver"]["detail"] and "580" in found["driver"]["remedy"]
    assert "/absent/gcc" in found["compiler"]["detail"] and "Install gcc" in found["compiler"]["remedy"]


def test_bad_arguments_exit_with_2(untouched):
    assert "trainer.wrokers" in untouched.command("doctor", "trainer.wrokers=2", status=2)
    assert "no recipe file" in untouched.command("doctor", "absent.yaml", status=2)
    assert "--time-limit" in untouched.command("doctor", "--time-limit=0", status=2)


@pytest.mark.ray
@pytest.mark.long
def test_on_slurm_it_takes_one_allocation_and_gives_it_back_even_if_killed(untouched):
    settings = ["recipe.yaml", *TWO_NODES, "cluster={kind: slurm, device: cpu, gpus_per_node: 1, slurm: {time: 30}}"]
    with running_slurm() as slurm:
        untouched.env |= slurm.env
        found = checks(untouched, *settings, prefix=slurm.inside)
        assert statuses(found) == ON_A_CPU
        assert "2 ranks on 2 node(s)" in found["collectives"]["detail"] and "All 2 node(s)" in found["disk"]["detail"]
        assert slurm.queue() == [] and len(slurm("squeue", "--noheader", "--states=all", "--format=%i").split()) == 1

        doctor = untouched.start("doctor", *settings, prefix=slurm.inside)
        wait_for(lambda: "reservation" in untouched.output)
        assert slurm.queue() and list(untouched.path.glob(".grpoflow-doctor-*"))
        doctor.send_signal(signal.SIGKILL)
        wait_for(lambda: not slurm.queue(), 60, pause=0.5)


@pytest.mark.ray
@pytest.mark.long
def test_on_a_ray_cluster_it_names_the_node_that_fails(untouched):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"', "sh"]
    cluster = f"cluster={{kind: ray, device: cpu, gpus_per_node: 1, address: '{HEAD}'}}"
    with private_network() as inside:
        nodes = RayNodes(inside, untouched.env)
        untouched.env |= nodes.client_env
        for name, prefix in (("sound", ()), ("cramped", small)):
            nodes.add(name, "--num-cpus=1", env={"SLURMD_NODENAME": name}, prefix=prefix)
        found = checks(untouched, "recipe.yaml", *TWO_NODES, cluster, status=1, prefix=inside)
        wait_for(lambda: not nodes.actors(), 20)
    shutil.rmtree(nodes.scratch, ignore_errors=True)
    assert statuses(found) == ON_A_CPU | {"shared memory": "fail"}
    assert "fails on 1 of 2 node(s): cramped" in found["shared memory"]["detail"]


@pytest.mark.ray
@pytest.mark.long
def test_a_gpu_that_computes_nothing_fails_every_check_of_values(untouched, null_gpu):
    untouched.env |= null_gpu
    found = checks(untouched, "recipe.yaml", "model.dtype=auto", "generator.backend=torch", status=1)
    of_values = dict.fromkeys(("gradient", "checkpoint", "refit"), "fail")
    assert statuses(found) == dict.fromkeys(NAMES, "pass") | {"collectives": "skip"} | of_values
    assert "by 1 of its norm" in found["gradient"]["detail"] and "only zeros" in found["checkpoint"]["detail"]
    assert "prove nothing" in found["refit"]["detail"]


@pytest.mark.gpu
def test_it_passes_on_a_card_within_five_minutes(untouched):
    del untouched.env["CUDA_VISIBLE_DEVICES"]
    untouched.env |= {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ}
    report = json.loads(untouched.command("doctor", "--json"))
    found = {check["name"]: check for check in report["checks"]}
    assert {name for name, status in statuses(found).items() if status != "pass"} <= {"collectives"}
    assert "with flex attention and compiled layers" in found["gradient"]["detail"]
    assert "slept and woke" in found["refit"]["detail"] and report["seconds"] < 300
