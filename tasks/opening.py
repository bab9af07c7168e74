"""Opens a run for the length of a flow run, and records how it ended."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from prefect import get_run_logger

from checkpoints.inputs import Inputs, input_warnings
from checkpoints.run_folder import RunFolder, RunRecord, State
from checkpoints.space import require_room_for_temporary_files
from gpu.preflight.preflight import preflight, survey
from grpo.config.recipe import Recipe
from grpo.config.redaction import scrubbed
from grpo.errors import Paused, PermanentError, RetriesSpent, RunCancelled, StorageFailed
from tasks.display import update_report
from tasks.notification import load_block, notify
from tasks.resume import reconcile
from tasks.run import Run
from tasks.stage import retryable, stage


@contextmanager
def open_run(recipe: Recipe, workdir: Path) -> Iterator[Run]:
    folder = RunFolder(Path(recipe.output))
    folder.require_usable()
    block = load_block(recipe.notify)
    with folder.locked():
        inputs, earlier = retryable(check, recipe.recovery)(recipe, workdir)
        run = Run(inputs, folder, earlier, partial(survey, inputs))
        run.log.on_warning = lambda message: get_run_logger().warning("%s", message)
        run.log.on_news = lambda message: get_run_logger().info("%s", message)
        try:
            resume(run)
            yield run
        except Paused as pause:  # It ends here, so that Prefect does not take it for a crash.
            _record_stop(run, state="paused", cause=str(pause))
            get_run_logger().warning("%s", pause)
        except Exception as error:
            cause = "\n".join([f"{run.log.place} failed: {error}", *getattr(error, "__notes__", ())])
            cause = scrubbed(cause, recipe.secrets)
            if isinstance(error, RunCancelled):
                _record_stop(run, state="cancelled", cause=f"{run.log.place} was interrupted.")
                raise
            _record_stop(run, state="failed", cause=cause, failed_worker=run.log.first_failed_worker)
            notify(block, f"The run in {folder.path} has stopped", cause)
            raise (type(error) if isinstance(error, PermanentError) else RetriesSpent)(cause) from error
        except BaseException:
            _record_stop(run, state="cancelled", cause=f"{run.log.place} was interrupted.")
            raise
        else:
            _complete(run)
        finally:
            update_report(run)


def check(recipe: Recipe, workdir: Path) -> tuple[Inputs, RunRecord | None]:
    require_room_for_temporary_files()
    return preflight(recipe, workdir)


@stage
def resume(run: Run) -> None:
    reconcile(run)
    run.require_gates_to_hold()
    if run.recipe.steps not in run.folder.checkpoints.steps() and run.log.record.state != "completed":
        # On a resume too, since other settings may leave other rows out.
        known = {event["message"] for event in run.folder.events.read()}
        for warning in (warning for warning in input_warnings(run.inputs, run.survey) if warning not in known):
            run.log.warn(warning)
        _tell_what_is_reused(run)


def _tell_what_is_reused(run: Run) -> None:
    for step in (step for step in run.folder.rollouts.steps() if step > run.log.record.step):
        if entry := run.rollouts.entry(step):
            scored = len(entry.groups) - len(run.rollouts.unscored(step))
            run.log.tell(
                "reused", f"Step {step} keeps {len(entry.groups)} generated group(s), {scored} of them scored."
            )


def _complete(run: Run) -> None:
    run.log.update(state="completed", workers=[])
    if run.recipe.checkpoint.drop_after_publish:
        run.folder.checkpoints.keep_only(set(run.log.record.milestones))


def _record_stop(run: Run, *, state: State, cause: str, **fields: object) -> None:
    # A full disk must not hide the cause, which is most likely that very disk.
    with suppress(StorageFailed):
        if run.log.record.state != "completed":
            run.log.update(workers=[], state=state, cause=cause, **fields)
            run.log.note(state, cause.partition("\n")[0], stage=run.log.stage, step=run.log.step)
