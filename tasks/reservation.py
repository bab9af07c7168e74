"""Reserves the workers, and gives them back on every way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from checkpoints.run import Run
from gpu.workers import Workers
from tasks.stage import stage


@stage
def reserve(run: Run, workers: Workers) -> None:
    workers.start()
    run.start_clock()


@contextmanager
def reserved_workers(run: Run) -> Iterator[Workers]:
    workers = Workers(run)
    try:
        reserve(run, workers)
        yield workers
    except Exception as error:
        try:  # The fault may be another worker's, and the checkpoint under way worth having.
            workers.commit_save(wait=True)
        except Exception as also:
            error.add_note(f"The checkpoint under way was lost too: {also}")
        raise
    finally:
        workers.release()
