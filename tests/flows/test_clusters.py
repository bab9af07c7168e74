"""The command on real clusters of several nodes: one of Ray's own, and Slurm."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest

from gpu.cluster.slurm import _REFRESH_SECONDS
from tests.flows.test_resume import undisturbed
from tests.support.needs import unshared
from tests.support.network import private_network
from tests.support.project import GRPOFLOW, wait_for
from tests.support.ray_nodes import HEAD, RayNodes
from tests.support.slurm import running_slurm, slurm_on_debian_machines

pytestmark = [pytest.mark.slow, pytest.mark.ray]

# A step does not get its scores while `hold` has a file of its number.
HOLDING_REWARD = """
import os, pathlib, sys, time
import beside_it
def letters(completion, step):
    hold = pathlib.Path("{folder}/hold")
    while (hold / str(step)).exists():
        hold.with_name("next").write_text(sys.prefix + " " + os.environ.get("FROM_RECIPE", ""))
        hold.with_name("next").rename(hold.with_name("holding-" + str(step)))
        time.sleep(0.05)
    return len(completion)
"""
TWO = ("trainer.workers=2", "generator.workers=1", "data.eval=null", "steps=5", "checkpoint.every=5")


@pytest.fixture
def held(project, forked):
    """A project with the weights that it must end with, and a reward that can hold a step up."""
    project.write_reward(HOLDING_REWARD.format(folder=project.path))
    (project.path / "beside_it.py").write_text("")
    project.expected = undisturbed(project, *TWO)
    return project


def hold_at(project, step):
    """Lets the step that was held go on."""
    earlier = set(project.path.glob("hold/*"))
    (mark := project.path / "hold" / str(step)).parent.mkdir(exist_ok=True)
    mark.touch()
    (project.path / f"holding-{step}").unlink(missing_ok=True)
    project.held_step = step
    for other in earlier - {mark}:
        other.unlink()


def wait_until_held(project, flow):
    wait_for(lambda: (project.path / f"holding-{project.held_step}").exists() or flow.poll() is not None, 300)
    assert flow.poll() is None, project.output


def seats(project):
    return [(seat.role, seat.node, seat.domain) for seat in project.folder.require_record().placement]


def python_without_prefect(folder):
    """Another environment with the same libraries, and neither Prefect nor grpoflow."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("prefect|grpoflow", entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.long
def test_on_four_labelled_nodes_actors_land_as_planned_and_a_node_can_be_lost(held, tmp_path_factory):
    python = python_without_prefect(tmp_path_factory.mktemp("workers"))
    settings = [
        *TWO,
        f"cluster={{kind: ray, device: cpu, gpus_per_node: 1, address: '{HEAD}', env: {{FROM_RECIPE: 7}}}}",
    ]
    with private_network() as inside:
        nodes = RayNodes(inside, held.env)
        held.env |= nodes.client_env
        for name, domain in (("n10", "a"), ("n9", "a"), ("n3", "b"), ("n4", "b")):
            nodes.add(
                name, "--num-cpus=1", f"--labels=grpoflow/node={name},grpoflow/rank={name},ray.io/gpu-domain={domain}"
            )
        hold_at(held, 3)
        flow = held.start(
            "run", "recipe.yaml", *settings, "cluster.segment_size=2", f"cluster.py_executable={python}", prefix=inside
        )
        wait_until_held(held, flow)
        workers = held.folder.require_record().workers
        assert seats(held) == [("trainer", "n3", "b"), ("trainer", "n4", "b"), ("generator", "n3", "b")]
        assert [nodes.node_of(worker.pid) for worker in workers] == ["n3", "n4", "n3", "n3"]
        assert (held.path / "holding-3").read_text() == f"{python.parents[1]} 7"
        assert {psutil.Process(worker.pid).nice() for worker in workers} == {psutil.Process().nice()}

        psutil.Process(workers[0].pid).suspend()  # Without its driver, Ray only asks it to end.
        nodes.lose("n4")
        next(one for one in held.processes() if "gpu.cluster.driver" in one.info["cmdline"][:4]).kill()
        hold_at(held, None)
        assert flow.wait() == 0, held.output
        assert seats(held) == [("trainer", "n9", "a"), ("trainer", "n10", "a"), ("generator", "n9", "a")]
        assert (held.weights(), held.learning()) == held.expected
        wait_for(lambda: not nodes.actors(), 20)

        other_ray = held.path / "other-ray"
        other_ray.mkdir()
        (other_ray / "sitecustomize.py").write_text(
            "import sys\nif 'gpu.cluster.driver' in sys.orig_argv[:4]:\n    import ray\n    ray.__version__ = '2.0.0'"
        )
        prefix = [*inside, "env", f"PYTHONPATH={other_ray}:{held.env.get('PYTHONPATH', '')}".rstrip(":")]
        shown = held.command("run", "recipe.yaml", *settings, "output=mismatched", status=2, prefix=prefix)
        assert re.search(r"Version mismatch.*Ray: 2\.\d\d.*Ray: 2\.0\.0", shown) and "had a fault" not in shown

        settings += ["trainer.workers=4", "output=more"]
        shown = held.command("run", "recipe.yaml", *settings, "cluster.wait_seconds=1", status=1, prefix=inside)
        assert "needs 4 GPU(s) or CPU worker(s), and 3 node(s) offer 3, so 1 are missing" in shown
        own_disk = [
            *unshared("--mount"),
            "sh",
            "-c",
            f'mount -t tmpfs tmpfs {shlex.quote(str(held.path))} && exec "$@"',
            "sh",
        ]
        nodes.add("blind", "--num-cpus=1", "--labels=grpoflow/node=blind", prefix=own_disk)
        assert re.search(
            "cannot see the run folder .*: blind",
            held.command("run", "recipe.yaml", *settings, status=2, prefix=inside),
        )
    shutil.rmtree(nodes.scratch, ignore_errors=True)


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as running:
        yield running


ON_SLURM = (*TWO, "cluster={kind: slurm, device: cpu, gpus_per_node: 1, ports: [21000, 21999], slurm: {time: 30}}")


def test_a_run_spans_allocations_through_a_time_limit_and_a_preemption(held, slurm):
    held.env |= slurm.env
    # With most of the limit as the margin, the run has to leave as soon as the limit is lowered.
    settings = [
        *ON_SLURM,
        "cluster.env.PYTHONPATH=/theirs",
        "cluster.slurm={spare_seconds: 900, sbatch: ['--comment=a b; $(c)']}",
    ]
    hold_at(held, 2)
    flow = held.start("run", "recipe.yaml", *settings, prefix=slurm.inside)
    wait_until_held(held, flow)
    (first,) = slurm.queue()
    assert "Comment=a b; $(c)" in slurm("scontrol", "show", "job", first)
    assert [node for _, node, _ in seats(held)] == ["n1", "n2", "n1"]
    slurm("scontrol", "update", f"JobId={first}", "TimeLimit=10")
    time.sleep(_REFRESH_SECONDS)
    hold_at(held, 4)
    wait_until_held(held, flow)
    (second,) = slurm.queue()
    assert (second != first, held.folder.checkpoints.steps(), held.events("fault")) == (True, [2], [])

    slurm("scancel", second)
    hold_at(held, 5)
    wait_until_held(held, flow)
    assert f"The Slurm job {second} has ended" in held.events("fault")[0]["message"]
    hold_at(held, None)
    assert flow.wait() == 0, held.output
    assert (held.weights(), held.learning()) == held.expected
    assert (slurm.queue(), len(held.events("allocation")), len(held.events("time limit"))) == ([], 3, 1)
    held.require_no_processes(seconds=20)


@pytest.mark.long
def test_a_node_that_keeps_failing_is_left_out_and_a_killed_flow_gives_its_nodes_back(held, slurm):
    held.env |= slurm.env
    hold_at(held, 1)
    flow = held.start("run", "recipe.yaml", *ON_SLURM, prefix=slurm.inside)
    for step in (1, 2):
        wait_until_held(held, flow)
        os.kill(held.worker("trainer").pid, signal.SIGKILL)
        hold_at(held, step + 1)
    wait_until_held(held, flow)
    assert [node for _, node, _ in seats(held)] == ["n2", "n3", "n2"]
    flow.kill()
    wait_for(lambda: not slurm.queue(), 60, pause=0.5)
    held.require_no_processes(seconds=30)


@pytest.mark.long
def test_inside_an_allocation_a_run_pauses_for_the_limit_and_for_a_preemption_and_goes_on(held, slurm):
    held.env |= slurm.env
    command = shlex.join([GRPOFLOW, "run", "recipe.yaml", *ON_SLURM, "cluster.slurm.spare_seconds=900"])
    held.program = "sbatch"
    job = ["--wait", "--nodes=2", "--output=job.log", f"--wrap={command}"]
    held.command(*job, "--time=10", status=75, prefix=slurm.inside)
    record = held.folder.require_record()
    assert (record.state, record.step, held.folder.checkpoints.steps()) == ("paused", 1, [1])

    hold_at(held, 3)
    job[-1] = f"--wrap=trap : TERM; {command}; echo $? >> statuses"
    flow = held.start(*job, "--time=60", "--requeue", "--exclusive", prefix=slurm.inside)
    wait_until_held(held, flow)
    (preempted,) = slurm.queue()
    everything = ["--partition=urgent", "--nodes=3", "--exclusive", "--output=/dev/null"]
    urgent = slurm("sbatch", "--parsable", *everything, "--wrap=sleep 600")
    wait_for(lambda: slurm("squeue", "--noheader", f"--job={urgent}", "--format=%T") == "RUNNING", 120, pause=0.5)
    assert (held.folder.require_record().state, (held.path / "statuses").read_text()) == ("paused", "75\n")
    hold_at(held, None)
    slurm("scancel", urgent)
    slurm("scontrol", "update", f"JobId={preempted}", "StartTime=now")
    assert flow.wait() == 0
    assert (held.path / "statuses").read_text().split() == ["75", "0"]
    assert (held.weights(), held.learning(), slurm.queue()) == (*held.expected, [])


@pytest.mark.long
def test_a_slurm_node_that_cannot_see_the_run_folder_is_named(project, slurm, tmp_path_factory):
    # On the nodes, srun starts this in place of the shell.
    shell, hiding = tmp_path_factory.mktemp("bin") / "sh", f'mount -t tmpfs tmpfs {project.path} && exec /bin/sh "$@"'
    hidden = shlex.join([*unshared("--mount"), "/bin/sh", "-c", hiding, "sh"])
    shell.write_text(f'#!/bin/sh\n[ -n "$SLURMD_NODENAME" ] && exec {hidden} "$@"\nexec /bin/sh "$@"\n')
    shell.chmod(0o755)
    project.env |= slurm.env | {"PATH": f"{shell.parent}:{project.env['PATH']}"}
    shown = project.command("run", "recipe.yaml", *ON_SLURM, status=2, prefix=slurm.inside)
    assert re.search(r"cannot see the run folder .*: n\d", shown)
    assert slurm.queue() == []


@pytest.mark.long
def test_a_flow_on_the_first_node_of_its_job_trains_across_two_debian_machines(held):
    with slurm_on_debian_machines() as slurm:
        held.env |= slurm.env
        held.env.pop("GLOO_SOCKET_IFNAME", None)  # Other tests keep gloo on loopback with it.
        held.program, command = "sbatch", shlex.join([GRPOFLOW, "run", "recipe.yaml", *ON_SLURM, "recovery.retries=0"])
        flow = held.start("--wait", "--nodes=2", "--output=job.log", f"--wrap={command}", prefix=slurm.inside)
        assert flow.wait() == 0, (held.path / "job.log").read_text()
    assert [node for _, node, _ in seats(held)] == ["n1", "n2", "n1"]
    assert (held.weights(), held.learning()) == held.expected


@pytest.mark.long
def test_a_run_whose_node_cannot_reach_the_head_shows_the_cause_and_the_remedy(project):
    with slurm_on_debian_machines() as slurm:
        project.env |= slurm.env
        # The first machine gets an address that the second has no route to.
        slurm("ip", "addr", "add", "198.51.100.1/32", "dev", "eth0")
        settings = [*ON_SLURM, "cluster.slurm.head_address=198.51.100.1", "recovery.retries=0"]
        shown = project.command("run", "recipe.yaml", *settings, status=1, prefix=slurm.inside)
        assert re.search(r"n2 cannot reach Ray's head at 198\.51\.100\.1:.*Set `cluster.slurm.head_address`", shown)
        assert slurm.queue() == []


def test_a_request_that_slurm_cannot_meet_is_refused_by_check(project, slurm):
    project.env |= slurm.env
    shown = project.command(
        "check", "recipe.yaml", *ON_SLURM, "cluster.slurm.partition=absent", status=2, prefix=slurm.inside
    )
    assert "Slurm refuses the allocation" in shown


def test_topology_prints_json(project):
    project.env |= {"SLURM_TOPOLOGY_ADDR": "b8.tux1", "PATH": ""}
    assert json.loads(project.command("topology")) == {"domain": None, "rank": "b00000008.tux00000001"}
