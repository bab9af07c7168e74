"""The nightly flow: every case of a suite as a child flow, and one verdict."""

from contextlib import chdir
from pathlib import Path

from prefect import flow, get_run_logger
from prefect.runtime import flow_run

from checkpoints.nightly.history import History
from checkpoints.nightly.summary import headline, in_words, write_summaries
from flows.deployment_context import working_folder
from flows.training import grpo
from grpo.errors import BadInput, NightFailed, Paused
from grpo.suite import SuiteFile
from tasks.display import tolerantly
from tasks.nightly import run_case, show_night
from tasks.notification import load_block, notify


@flow(name="nightly", persist_result=False)
def nightly(suite: str, again: bool = False) -> str:
    """Runs a suite's cases and judges them. A retry runs only those that did not pass.

    Args:
        suite: A YAML file, or a built-in name: cpu or gpu.
        again: Retry the latest night instead of starting a new one.
    """
    workdir = working_folder()
    file = SuiteFile(suite, workdir)
    history, block = History(Path(file.suite.output)), load_block(file.suite.notify)
    # A child flow is no deployment's run, and takes the current folder for its own.
    with history.locked(), chdir(workdir):
        if again and not history.nights():
            raise BadInput(f"{history.path} holds no night to run again.")
        night, results = history.nights()[-1] if again else history.night_of(str(flow_run.id)), []
        for case in file.suite.cases:
            earlier = night.result(case.name)
            if not (earlier and earlier.verdict == "passed"):
                run_case(file, history, night, case.name, _train)
            result = night.result(case.name)
            assert result
            results.append(result)
            get_run_logger().info("%s", in_words(result))
        write_summaries(night, file.name, results)
    tolerantly("An artifact", lambda: show_night(history, night, results))
    verdict = f"{headline(file.name, results)}. The night is in {night.path}."
    if failed := [result for result in results if result.verdict != "passed"]:
        notify(block, headline(file.name, results), "\n".join(map(in_words, failed)))
        raise NightFailed(verdict)
    return verdict


def _train(case: str, recipe: Path) -> None:
    if paused := grpo.with_options(flow_run_name=case)(str(recipe)).paused:
        raise Paused(paused)
