"""Kills and freezes real processes at random moments. CHAOS_FAULTS sets how many, for each placement."""

import itertools
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from tests.support.needs import long
from tests.support.project import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.timeout(0 if "CHAOS_FAULTS" in os.environ else 900)]

SEED = int(os.environ.get("CHAOS_SEED", 0))
SILENCE = 6
STEPS_A_FAULT = 3
RECOVERY_SECONDS = 10
RAY = {"raylet": "raylet/raylet", "gcs": "gcs_server", "driver": "gpu.cluster.driver"}
KINDS = [(how, who) for how in ("kill", "freeze") for who in ("trainer", "generator", "scorer", *RAY, "flow")]
KINDS += [("kill", "server"), ("freeze", "server"), ("freeze", "machine")]
FAULTS = int(os.environ.get("CHAOS_FAULTS", len(KINDS)))
# Slow enough for a fault to land inside a step, and not only between two.
PACED_REWARD = (
    "import time\ndef letters(completion):\n    time.sleep(0.005)\n    return sum(map(str.isalpha, completion))"
)


class Machine(list):
    """All of a run's processes."""

    def send_signal(self, number):
        for process in self:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def victim(project, flow, who):
    if who == "flow":
        return psutil.Process(flow.pid)
    if who == "machine":
        return Machine(project.processes())
    with suppress(psutil.Error, StopIteration):
        if who == "server":  # The one that all tests share.
            # `as_dict` gives None for a zombie, such as a killed raylet, where `cmdline` would raise.
            own = psutil.Process().children(recursive=True)
            return next(p for p in own if "uvicorn" in (p.as_dict(["cmdline"])["cmdline"] or ()))
        if who in RAY:
            return next(
                p for p in project.processes() if any(word.endswith(RAY[who]) for word in (p.info["cmdline"] or [])[:4])
            )
        pid = project.worker(who).pid
        return next(process for process in project.processes() if process.pid == pid)
    return None


PLACEMENTS = {
    "shared weights": [],
    "real refit": ["generator.colocated=false"],
    # Random weights differ too much from step to step to be judged by old tokens, where a step has no fresh ones.
    "partial rollouts": ["rollout={partial: true, staleness: 2, max_new_tokens: 40}", "optimizer.lr=1e-4"],
}


@pytest.mark.parametrize("placement", [long("shared weights"), "real refit", long("partial rollouts")])
def test_a_tormented_run_ends_bit_for_bit_as_an_undisturbed_one(served, forked, placement):
    rng, steps = random.Random(SEED), STEPS_A_FAULT * FAULTS + 12
    # Each placement goes on with the kinds of fault that the one before has not come to.
    first = FAULTS * list(PLACEMENTS).index(placement)
    kinds = itertools.islice(itertools.cycle(rng.sample(KINDS, len(KINDS))), first, None)
    rng = random.Random(f"{SEED} {placement == 'shared weights'}")
    served.write_reward(PACED_REWARD)
    command = [
        "run",
        "recipe.yaml",
        f"steps={steps}",
        "algorithm.kl=0.05",
        "optimizer={schedule: cosine, warmup_steps: 2}",
    ]
    command += [*PLACEMENTS[placement], "checkpoint={every: 4, keep: 1}", "evaluate.every=5"]
    command += [f"recovery={{retries: 20, silence_seconds: {SILENCE}}}"]
    served.flow(*command[2:], output="undisturbed")

    flow, done, began, due = served.start(*command), Counter(), time.monotonic(), 0
    for number, (how, who) in zip(range(FAULTS), kinds, strict=False):
        # A quarter of the faults strike while the run is recovering from the one before.
        strikes_recovery = number and rng.random() < 0.25
        due = due if strikes_recovery else max(served.step() + 1, STEPS_A_FAULT * number)
        wait_for(lambda: served.step() >= due or flow.poll() is not None, 400)  # noqa: B023
        # It comes no later than the recovery's end, or the run would use up its steps meanwhile.
        step, end = served.step(), time.monotonic() + rng.uniform(0, RECOVERY_SECONDS if strikes_recovery else 0.25)
        wait_for(lambda: time.monotonic() > end or (strikes_recovery and served.step() > step))  # noqa: B023
        target = wait_for(lambda: flow.poll() is not None or victim(served, flow, who))  # noqa: B023
        assert flow.poll() is None, f"the run ended after {done}:\n{served.output}"
        with suppress(psutil.NoSuchProcess):
            target.send_signal(signal.SIGKILL if how == "kill" else signal.SIGSTOP)
        done[how, who] += 1
        print(f"Fault {number} at step {served.step()}: {how} {who}")
        if how == "freeze" and who in ("flow", "machine"):
            time.sleep(SILENCE + 2)
            target.send_signal(signal.SIGCONT)
        elif (how, who) == ("freeze", "server"):
            step = served.step()
            wait_for(lambda: served.step() > step + 1 or flow.poll() is not None, 400)  # noqa: B023
            Machine([target]).send_signal(signal.SIGCONT)
        elif who == "flow":
            flow.wait()
            served.require_no_processes(seconds=20)
            flow = served.start(*command)

    assert flow.wait() == 0, served.output
    assert served.weights() == served.weights("undisturbed")
    assert served.learning() == served.learning("undisturbed")
    assert [line["step"] for line in served.learning()] == list(range(steps + 1))
    assert served.events("fault")
    served.require_no_processes()
    assert not served.events("set aside")
    assert len(done) == min(FAULTS, len(KINDS))
    print(f"{steps} steps, {len(served.events('fault'))} retries, {time.monotonic() - began:.0f} s, {dict(done)}")
