"""The nightly flow: every case of a suite as a child flow, and one verdict."""

import copy
import inspect
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import httpx
from prefect import get_run_logger
from prefect.runtime import deployment, flow_run

from checkpoints.nightly.history import History, Night, Result
from checkpoints.nightly.summary import headline, in_words, write_summaries
from flows.deployment_context import working_folder
from flows.durable import DurableFlow
from flows.training import grpo
from grpo.config.suite import SuiteFile
from grpo.errors import BadInput, NightFailed, Paused, RunCancelled, some_of
from tasks.display import tolerantly
from tasks.nightly import run_case, show_night
from tasks.notification import load_block, notify


@partial(DurableFlow, name="nightly")
def nightly(suite: str, again: bool = False, case: str | None = None) -> str:
    """Runs a suite's cases and judges them. A retry runs only those that did not pass.

    Args:
        suite: A YAML file, or a built-in name: cpu or gpu.
        again: Retry the latest night instead of starting a new one.
        case: Try only this case. It is judged against the earlier nights, and does not become one.
    """
    workdir = working_folder()
    file = SuiteFile(suite, workdir)
    history, names = History(Path(file.suite.output)), [each.name for each in file.suite.cases]
    if case and case not in names:
        raise BadInput(f"The suite has no case {case}. It has {some_of(names, 20)}.")
    # Not by a concurrency limit: that is a lease in the server's memory, and Prefect ends a flow that loses it.
    if deployment.id and history.is_in_use():
        raise RunCancelled(f"Another night of this suite is still running in {history.path}.")
    block = None if case else load_block(file.suite.notify)
    try:
        # A child flow is no deployment's run, and takes the current folder for its own.
        with history.locked(), chdir(workdir):
            night = history.trial() if case else _night(history, again)
            results = [_result(file, history, night, name) for name in ([case] if case else names)]
            write_summaries(night, file.name, results)
    except Exception as error:
        notify(block, f"{file.name}: the night has no verdict", str(error))
        raise
    tolerantly("An artifact", lambda: show_night(history, night, results))
    verdict = f"{in_words(results[0]) if case else headline(file.name, results)}\nIt is all in {night.path}."
    if failed := [result for result in results if result.verdict != "passed"]:
        notify(block, headline(file.name, results), "\n".join(map(in_words, failed)))
        raise NightFailed(verdict)
    return verdict


def _night(history: History, again: bool) -> Night:
    if again and not history.nights():
        raise BadInput(f"{history.path} holds no night to run again.")
    return history.nights()[-1] if again else history.night_of(str(flow_run.id))


def _result(file: SuiteFile, history: History, night: Night, case: str) -> Result:
    earlier = night.result(case)
    if not (earlier and earlier.verdict == "passed"):
        with suppress(NightFailed):  # The other cases go on, and the night fails at its end.
            run_case(file, history, night, case, _train)
    result = night.result(case)
    assert result
    get_run_logger().info("%s", in_words(result))
    return result


def _train(case: str, recipe: Path) -> None:
    child = copy.copy(grpo)  # `with_options` would make it an ordinary flow.
    child.flow_run_name = case
    try:
        summary = child(str(recipe))
    except httpx.HTTPError:  # The server cannot record a child flow just now. The case's tasks then belong to this one.
        summary = inspect.unwrap(grpo.fn)(str(recipe))
    if summary.paused:
        raise Paused(summary.paused)
