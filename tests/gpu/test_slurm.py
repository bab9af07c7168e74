"""What a run asks of real Slurm sites that are set up in different ways. Nothing here starts Ray."""

import os
import pickle
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest

from gpu.cluster.slurm import Allocation, carried, require_accepted, sbatch_options
from gpu.cluster.srun import Srun
from gpu.processes.variables import python_module
from grpo.errors import BadInput
from tests.support.parts import plan_for
from tests.support.project import wait_for
from tests.support.slurm import MACHINES, NODE_MEGABYTES, running_slurm, slurm_on_debian_machines

pytestmark = pytest.mark.slow

COUNTS_MEMORY = {"SelectTypeParameters": "CR_CPU_Memory", "DefMemPerCPU": 100}


@pytest.fixture
def plan(tiny):
    """Gives the plan for two nodes of two GPUs, with these settings in `cluster.slurm`."""

    def with_settings(settings=""):
        cluster = f"cluster={{kind: slurm, gpus_per_node: 2, wait_seconds: 10, slurm: {{{settings}}}}}"
        return plan_for(tiny(), "trainer.workers=4", cluster)

    return with_settings


@pytest.fixture
def site(tmp_path, monkeypatch):
    with ExitStack() as stack:

        def start(refused=(), **changes):
            slurm = stack.enter_context(running_slurm(**changes))
            slurm.put_on_path(tmp_path / "bin", monkeypatch, refused)
            return slurm

        yield start


@contextmanager
def allocated(plan, folder):
    (folder / "logs").mkdir()
    allocation = Allocation(plan, folder)
    try:
        allocation.submit(frozenset())
        allocation.wait_until_granted()
        yield allocation
    finally:
        allocation.release()


def gpus_of_each_node(allocation, folder):
    """Runs the launcher's srun, with another program in place of Ray."""
    launcher = allocation.launcher(folder)
    command = [*launcher[: launcher.index("sh")], "sh", "-c", "echo gpus=$CUDA_VISIBLE_DEVICES"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    return re.findall(r"gpus=(\S*)", done.stdout)


def test_the_nodes_get_the_users_variables_and_no_command_line_shows_them(tiny, tmp_path):
    plan = plan_for(tiny(), "cluster={kind: slurm, gpus_per_node: 1, env: {KEY: 'it''s $a  secret', HOME: /home/x}}")
    allocation = Allocation(plan, tmp_path)
    allocation._step_must_ask_for_gpus = bool
    launcher = allocation.launcher(tmp_path)
    assert "secret" not in " ".join(launcher)
    on_a_node = [*launcher[launcher.index("sh") : launcher.index(sys.executable)], "printenv", "KEY", "HOME"]
    env = os.environ | carried(plan.recipe.cluster.variables)
    assert subprocess.check_output(on_a_node, env=env, text=True) == "it's $a  secret\n/home/x\n"


def megabytes_a_node(slurm, allocation):
    return int(re.search(r"TRES=\S*mem=(\d+)M", slurm("scontrol", "show", "job", allocation.job))[1]) // 2


def asked(plan, start):
    return [option for option in sbatch_options(plan) if option.startswith(start)]


@pytest.mark.parametrize(
    ("changes", "megabytes"),
    [
        ({}, NODE_MEGABYTES),
        ({"MaxMemPerNode": 3000}, 3000),
        ({"MaxMemPerCPU": 1500}, 3000),
        ({"refused": ["--mem"]}, 200),
    ],
    ids=str,
)
def test_whole_nodes_come_with_all_the_memory_that_the_site_allows(site, plan, tmp_path, changes, megabytes):
    slurm = site(**COUNTS_MEMORY, **changes)
    with allocated(plan(), tmp_path) as allocation:
        assert megabytes_a_node(slurm, allocation) == megabytes


def test_the_memory_cap_is_that_of_the_chosen_partition_unless_the_nodes_have_less(site, plan):
    slurm = site(**COUNTS_MEMORY, MaxMemPerNode=10 * NODE_MEGABYTES)
    slurm("scontrol", "update", "PartitionName=urgent", "MaxMemPerNode=5000")
    chosen = [asked(plan(settings), "--mem") for settings in ("", "partition: urgent", "sbatch: [-purgent]")]
    assert chosen == [["--mem=0"], ["--mem=5000M"], ["--mem=5000M"]]


def test_a_users_own_options_win_and_never_clash(site, plan, monkeypatch):
    site(**COUNTS_MEMORY)
    for option in ("--mem=500", "--mem-per-cpu=300", "--mem-per-gpu=300"):
        assert asked(plan(f"sbatch: [{option}]"), "--mem") == [option]
    for shared in ("exclusive: false", "sbatch: [--exclusive=user]"):
        assert asked(plan(shared), "--mem") == []
    for option in ("--gres=gpu:2", "--gpus-per-node=2", "--gpus-per-task=2", "--gpus=4"):
        assert asked(plan(f"sbatch: ['{option}']"), "--g") == [option]
    assert asked(plan("sbatch: ['--gres=scratch:1']"), "--g")[-1] == "--gres=gpu:2,scratch:1"  # Only the last counts.
    monkeypatch.setenv("SBATCH_MEM_PER_GPU", "100")
    assert asked(plan(), "--mem") == []


@pytest.mark.parametrize(
    ("changes", "settings", "gpus"),
    [
        ({"refused": ["--gpus"], "SelectType": "select/cons_res"}, "", "0,1"),
        ({"refused": ["--gres"]}, "", "0,1"),
        ({}, "sbatch: [--gpus=4]", "0,1"),
        ({"GresTypes": None}, "sbatch: [--gres=none]", ""),
    ],
    ids=str,
)
def test_gpus_are_asked_for_in_a_way_that_the_site_knows(site, plan, tmp_path, changes, settings, gpus):
    site(**changes)
    require_accepted(plan(settings))
    with allocated(plan(settings), tmp_path) as allocation:
        assert gpus_of_each_node(allocation, tmp_path) == [gpus, gpus]


def test_inside_a_job_of_whole_nodes_that_names_no_gpus_the_step_gets_them(site, plan, tmp_path, monkeypatch):
    job = site()("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    with allocated(plan(), tmp_path) as allocation:
        assert gpus_of_each_node(allocation, tmp_path) == ["0,1", "0,1"]


def test_a_request_that_cannot_work_is_refused_with_the_remedy(site, plan):
    site(GresTypes=None)
    for settings, message in {
        "": "Invalid generic resource.*add `--gres=none`",
        "sbatch: ['--gres=gpu:a100:1']": r"asks for 1 GPU\(s\) where `cluster.gpus_per_node` needs 2",
        "sbatch: [-G2]": r"asks for 2 GPU\(s\) where `cluster.gpus_per_node` needs 4",
    }.items():
        with pytest.raises(BadInput, match=message):
            require_accepted(plan(settings))


@pytest.fixture(scope="module")
def debian():
    """Two machines, and a job that holds both."""
    with slurm_on_debian_machines() as slurm:
        job = slurm("sbatch", "--parsable", "--nodes=2", "--output=/dev/null", "--wrap=sleep 3600")
        wait_for(lambda: "RUNNING" in slurm("squeue", "--noheader", "--format=%T", f"--jobs={job}"), 60, 0.2)
        yield slurm, job


def head_address_on_the_first_node(debian, plan, folder):
    slurm, job = debian
    (folder / "plan").write_bytes(pickle.dumps(plan))
    program = """
import pathlib, pickle
from gpu.cluster.slurm import Allocation
allocation = Allocation(pickle.loads(pathlib.Path("plan").read_bytes()), pathlib.Path())
allocation.wait_until_granted()
try:
    print(allocation.head_address())
except Exception as error:
    print(error)
"""
    return slurm("env", f"SLURM_JOB_ID={job}", sys.executable, "-c", program, cwd=folder)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", f"^{MACHINES['n1']}$"),
        ("head_address: n1", f"n1 is the loopback address 127.0.1.1 .* such as {MACHINES['n1']}"),
    ],
)
def test_the_head_is_not_put_on_loopback_when_the_flow_runs_on_a_node(debian, plan, tmp_path, settings, expected):
    assert re.search(expected, head_address_on_the_first_node(debian, plan(settings), tmp_path))


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (
            [*python_module("gpu.cluster.ray_start"), f"{MACHINES['n1']}:6390"],
            r"status 1: The node n2 cannot reach Ray's head at \S+:6390 \(Connection refused\)\. Set `cluster\.slurm",
        ),
        (["sh", "-c", "exec env /absent/python"], "status 127: env: ./absent/python.: No such file"),
    ],
    ids=["no head", "no interpreter"],
)
def test_a_node_that_cannot_join_says_why(debian, monkeypatch, program, cause):
    slurm, job = debian
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    srun = Srun([*slurm.inside, "srun", f"--jobid={job}", "--nodes=1", "--nodelist=n2", "--overlap", *program])
    assert re.search(cause, wait_for(srun.failure, 60))
