"""The check of the refit: a few steps of generate, train and refit, with the workers of a real run."""

import math

from checkpoints.journal.entry import Entry, Stamp, StoredGroup
from gpu.cluster.context import RunContext
from gpu.doctor.listener import DoctorListener
from gpu.doctor.results import TimedOut, log_tail
from gpu.doctor.tiny_recipe import GROUP, NEW_TOKENS, PROMPT_TOKENS
from gpu.generators.dispatch import Generation, Occupancy
from gpu.machine.fault import MachineFault
from gpu.workers.manager import WorkerManager
from gpu.workers.policy import PolicyWorkers
from grpo.algorithm.parity import gap_limit
from grpo.algorithm.rollouts import Assignment, GroupId, Sampling, Score
from grpo.algorithm.settings import Algorithm
from grpo.data.problems import Problem
from grpo.errors import TimeSpent
from grpo.planning.intake import Intake
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock
from grpo.planning.schedule import in_waves

_REFITS = 3
# The updates must move the model this many times further than trainer and generator may differ.
_LEAST_MOVEMENT = 3


def refit(run: RunContext, manager: WorkerManager, listener: DoctorListener, seconds: float) -> str:
    def failed_log() -> str:
        return log_tail(run.folder.path / listener.first_failed_worker.log) if listener.first_failed_worker else ""

    run.clock = RunClock(seconds)
    try:
        found = _take_steps(run, manager)
        for fault in listener.faults:  # A run would survive a lost engine, but the check must fail.
            raise fault
    except TimeSpent:
        failed = listener.first_failed_worker
        waited_for = f": {failed.role} {failed.rank} on {failed.host} was still at work" if failed else ""
        raise TimedOut(f"It did not finish within {seconds:g} s{waited_for}.\n{failed_log()}") from None
    except Exception as error:
        error.add_note(failed_log())
        raise
    return found


def _take_steps(run: RunContext, manager: WorkerManager) -> str:
    plan, policy = run.plan, PolicyWorkers(manager, run.plan, run.listener.note_fault)
    limit = gap_limit(plan.recipe.model_copy(update={"algorithm": Algorithm()}), plan.dtype)  # The default limit.
    manager.fill("trainer", "generator")
    policy.choose_fit(None)
    policy.start_trainers(None, 0)
    samples, gaps = [], []
    for version in range(_REFITS + 1):
        policy.start_engines()
        if len(policy.engines_with(version)) < plan.engines:
            policy.put_engines_to_sleep()
            policy.refit()
        samples.append(_sample(run, manager, version))
        gaps.append(_train(run, policy, version + 1, samples[-1]))
        if not gaps[-1] <= limit:
            when = f"After refit {version}" if version else "Before any update"
            raise MachineFault(
                f"{when}, the log-probabilities of the {plan.generator} generator differ from the trainer's by "
                f"{gaps[-1]:.2g} nats a token, and the limit is {limit:g}."
            )
    # Models that never change would agree too. So check that the trainer has moved away from the base model.
    moved = _train(run, policy, _REFITS + 2, samples[0])
    if not moved >= _LEAST_MOVEMENT * limit:
        raise MachineFault(
            f"The updates moved the model by only {moved:.2g} nats a token, so its refits prove nothing.",
            "Mend `gradient` first.",
        )
    return (
        f"After each of {_REFITS} {_route(plan)}, the {plan.generator} generator is within {max(gaps):.1g} nats a "
        f"token of the trainer, which has moved {moved:.2g} from the base model.{_on_sleeping(plan)}"
    )


def _sample(run: RunContext, manager: WorkerManager, version: int) -> Entry:
    """Uses the same long prompts every time, to expose a prefix cache that survives a refit."""

    def assignment(group: GroupId) -> Assignment:
        return Assignment(group, 0, Problem("doctor", _prompt(group.slot)), 1000 * group.slot + GROUP * version)

    ids, stamp = (
        [GroupId(version + 1, 0, at) for at in range(run.plan.recipe.rollout.prompts)],
        Stamp(version, "doctor"),
    )
    groups: list[StoredGroup] = []
    intake = Intake(in_waves(ids, run.plan.groups_in_a_wave(GROUP), run.plan.engines), len(ids))
    generation = Generation(manager, run, intake, lambda commit: groups.extend(commit.groups), Occupancy())
    folder = run.folder.rollouts.commits(version + 1)
    generation.begin(manager.engines, folder, stamp, Sampling(GROUP, NEW_TOKENS, 1.0), assignment)
    generation.end()
    scores = [Score(float(at)) for at in range(GROUP)]
    return Entry([StoredGroup(summary.with_scores(scores), location) for summary, location in groups], stamp)


def _prompt(slot: int) -> str:
    return (f"This is prompt {slot}, and the model goes on from it. " * 3)[:PROMPT_TOKENS]


def _train(run: RunContext, policy: PolicyWorkers, step: int, entry: Entry) -> float:
    """Returns how far the trainer's log-probabilities were from those in the entry, before the update."""
    policy.put_engines_to_sleep()
    return math.log(policy.train(step, run.folder.rollouts.folder, entry)["logprob_error"])


def _route(plan: Plan) -> str:
    return "updates of the shared weights" if plan.shares_weights else f"refits through {plan.refit}"


def _on_sleeping(plan: Plan) -> str:
    if plan.device == "cpu":
        return " Left out: vLLM's sleep and wake, which need a GPU."
    if plan.generator != "vllm":
        return f" Left out: vLLM, which is not {'in use' if plan.hardware.has_vllm else 'installed here'}."
    return " It slept and woke for each." if plan.request.colocated else " It has its own GPUs, and does not sleep."
