"""The check of the refit: a few steps of generate, train and refit, through the `Workers` of a real run."""

import math
from dataclasses import replace

from checkpoints.journal import Entry
from checkpoints.run import Run
from gpu.doctor.results import TimedOut, log_tail
from gpu.doctor.tiny_recipe import GROUP, NEW_TOKENS, PROMPT_TOKENS
from gpu.machine.fault import MachineFault
from gpu.workers.stages import Workers
from grpo.algorithm.parity import gap_limit
from grpo.algorithm.rollouts import Assignment, Group, GroupId, Sampling, Score
from grpo.algorithm.settings import Algorithm
from grpo.data.problems import Problem
from grpo.errors import TimeSpent
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock

_REFITS = 3
# The updates must move the model this many times further than trainer and generator may differ.
_LEAST_MOVEMENT = 3


def refit(run: Run, workers: Workers, seconds: float) -> str:
    run.clock = RunClock(seconds)
    try:
        return _take_steps(run, workers)
    except TimeSpent:
        failed = run.first_failed_worker
        waited_for = f": {failed.role} {failed.rank} on {failed.host} was still at work" if failed else ""
        raise TimedOut(f"It did not finish within {seconds:g} s{waited_for}.\n{_failed_log(run)}") from None
    except Exception as error:
        error.add_note(_failed_log(run))
        raise


def _take_steps(run: Run, workers: Workers) -> str:
    plan = run.plan
    limit = gap_limit(run.recipe.model_copy(update={"algorithm": Algorithm()}), plan.dtype)  # That of a usual run.
    samples, gaps = [], []
    for version in range(_REFITS + 1):
        samples.append(_sample(run, workers, version))
        gaps.append(_train(run, workers, version + 1, samples[-1]))
        if not gaps[-1] <= limit:
            when = f"After refit {version}" if version else "Before any update"
            raise MachineFault(
                f"{when}, the log-probabilities of the {plan.generator} generator differ from the trainer's by "
                f"{gaps[-1]:.2g} nats a token, and the limit is {limit:g}."
            )
    # Two models that never change would agree too. So the base model's samples must not fit the trainer any more.
    moved = _train(run, workers, _REFITS + 2, samples[0])
    if not moved >= _LEAST_MOVEMENT * limit:
        raise MachineFault(
            f"The updates moved the model by only {moved:.2g} nats a token, so its refits prove nothing.",
            "Mend `gradient` first.",
        )
    return (
        f"After each of {_REFITS} {_route(plan)}, the {plan.generator} generator is within {max(gaps):.1g} nats a "
        f"token of the trainer, which has moved {moved:.2g} from the base model.{_on_sleeping(plan)}"
    )


def _sample(run: Run, workers: Workers, version: int) -> list[Group]:
    """Always for the same long prompts, so that a prefix cache that outlives its weights shows."""
    assignments = [
        Assignment(GroupId(version + 1, 0, slot), 0, Problem("doctor", _prompt(slot)), 1000 * slot + GROUP * version)
        for slot in range(run.recipe.rollout.prompts)
    ]
    groups, _ = workers.generate(version, assignments, Sampling(GROUP, NEW_TOKENS, 1.0))
    return [
        replace(group, completions=tuple(replace(c, score=Score(float(at))) for at, c in enumerate(group.completions)))
        for group in groups
    ]


def _prompt(slot: int) -> str:
    return (f"This is prompt {slot}, and the model goes on from it. " * 3)[:PROMPT_TOKENS]


def _train(run: Run, workers: Workers, step: int, groups: list[Group]) -> float:
    """Returns how far the trainer's log-probabilities were from those in `groups`, before the update."""
    run.folder.rollouts.write(step, Entry(groups, run.stamp(step - 1, run.plan.fingerprint)))
    return math.log(workers.train(step)["logprob_error"])


def _route(plan: Plan) -> str:
    return "updates of the shared weights" if plan.shares_weights else f"refits through {plan.refit}"


def _on_sleeping(plan: Plan) -> str:
    if plan.device == "cpu":
        return " Left out: vLLM's sleep and wake, which need a GPU."
    if plan.generator != "vllm":
        return f" Left out: vLLM, which is not {'in use' if plan.hardware.has_vllm else 'installed here'}."
    return " It slept and woke for each." if plan.request.colocated else " It has its own GPUs, and does not sleep."


def _failed_log(run: Run) -> str:
    return log_tail(run.folder.path / run.first_failed_worker.log) if run.first_failed_worker else ""
