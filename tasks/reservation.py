"""Reserves the workers, hands over from one allocation to the next, and gives them back on every way out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpu.cluster import slurm
from grpo.errors import Paused, TimeLimit
from grpo.planning.deadline import seconds_needed
from tasks.run import Run
from tasks.stage import stage
from tasks.workers import Workers


@stage
def reserve(run: Run, workers: Workers) -> None:
    workers.recovery.start()
    run.log.start_timing_step()


@stage
def hand_over(run: Run, workers: Workers, *, step: int) -> None:
    workers.recovery.begin_save(step)
    workers.saves.finish(wait=True)
    workers.release()
    run.folder.note("time limit", f"Saved step {step} and left the allocation before its time limit.", step=step)


def stay_within_time_limit(run: Run, workers: Workers, step: int) -> None:
    """Leaves an allocation that may not last until the next refit and a save. Only at a refit is nothing under way."""
    left, saves, schedule = workers.manager.reservation.seconds_left(), workers.saves, run.schedule
    if not 0 < step < run.recipe.steps or left == float("inf") or not schedule.may_refit_at(step):
        return
    until = schedule.next_refit(step)
    if left > seconds_needed(
        run.plan, run.log.metrics, until - step, schedule.evaluates_at(until), saves.slowest, saves.is_under_way
    ):
        return
    hand_over(run, workers, step=step)
    if workers.manager.reservation.is_inherited:
        raise Paused(f"Paused after step {step}, before the job's time limit. The same command goes on from here.")
    reserve(run, workers)


@contextmanager
def reserved_workers(run: Run) -> Iterator[Workers]:
    workers = Workers(run)
    try:
        reserve(run, workers)
        yield workers
    except Exception as error:
        try:  # The fault may be another worker's, and the checkpoint under way worth having.
            workers.saves.finish(wait=workers.saves.is_under_way)
        except Exception as also:
            if str(also) != str(error):
                error.add_note(f"The checkpoint under way was lost too: {also}")
        raise
    finally:
        if sys.exception() is None:
            workers.release()
        else:
            with suppress(Exception):  # Such as a full disk, which must not hide why the run has stopped.
                workers.release(is_stop=True)


@contextmanager
def pausing_with_the_job(run: Run) -> Iterator[None]:
    """Slurm ends a flow that runs inside a job with that job, by a signal or by taking the workers first."""
    try:
        yield
    except Paused:
        raise
    except BaseException as error:
        if run.recipe.cluster.kind == "slurm" and (enclosing := slurm.enclosing_job()):
            job = slurm.look_up(enclosing)
            if isinstance(error, TimeLimit) or (job and job.ending in ("TIMEOUT", "PREEMPTED")):
                raise Paused(
                    "The job has reached its time limit, or was preempted. The same command goes on."
                ) from error
        raise
