"""Makes a function a stage: a Prefect task that is retried after passing faults, and tells the run about each."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun

from gpu.cluster.slurm import enclosing_job
from grpo.config.recipe import Recovery
from grpo.config.redaction import scrubbed
from grpo.errors import PermanentError, StorageFailed, TimeLimit
from tasks.run import Run
from tasks.signals import raise_any_signal_behind

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LONGEST_BACKOFF_SECONDS = 300


@functools.lru_cache(maxsize=64)
def retryable(function: Callable[..., Any], recovery: Recovery) -> Task[..., Any]:
    """Never cached by Prefect: a cached `train` would let a retry skip updates that the restored weights lack."""
    delays = [min(recovery.backoff_seconds * 2**retry, _LONGEST_BACKOFF_SECONDS) for retry in range(recovery.retries)]
    takes_step = "step" in function.__annotations__
    return Task(
        function,
        task_run_name=function.__name__ + (" step {step}" if takes_step else ""),
        retries=recovery.retries,
        retry_delay_seconds=delays or 0,
        retry_condition_fn=_is_passing,
        cache_policy=NO_CACHE,
        persist_result=False,
    )


def stage(function: Callable[Concatenate[Run, Arguments], Result]) -> Callable[Concatenate[Run, Arguments], Result]:
    """A stage that belongs to a step is told it by the keyword `step`."""

    @functools.wraps(function)
    def attempt(run: Run, *args: Any, **kwargs: Any) -> Result:
        run.clock.require_time()
        run.require_to_go_on()
        try:
            return function(run, *args, **kwargs)
        except Exception as fault:
            raise_any_signal_behind(fault)
            _hide_secrets(fault, run.recipe.secrets)
            if not isinstance(fault, StorageFailed):
                run.require_sound_surroundings()
            if not isinstance(fault, PermanentError):
                run.log.note_fault(fault)
            raise

    @functools.wraps(function)
    def run_as_task(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        run.log.begin_stage(function.__name__, cast(int | None, kwargs.get("step")))
        result: Result = retryable(attempt, run.recipe.recovery)(run, *args, **kwargs)
        run.log.end_stage()
        return result

    return run_as_task


def _hide_secrets(fault: BaseException | None, secrets: tuple[str, ...]) -> None:
    """In place, as Prefect stores the exception with its causes."""
    while fault is not None:
        fault.args = tuple(scrubbed(part, secrets) if isinstance(part, str) else part for part in fault.args)
        fault = fault.__context__


def _is_passing(_task: Task[..., Any], _run: TaskRun, state: State[Any]) -> bool:
    # A flow that runs inside the allocation has no other to go to.
    return not (isinstance(state.data, PermanentError) or (isinstance(state.data, TimeLimit) and enclosing_job()))
