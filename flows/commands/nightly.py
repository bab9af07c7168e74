import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from checkpoints.files import writing_to
from checkpoints.nightly.history import History
from checkpoints.nightly.summary import in_words
from flows.embedded import PrefectSession
from flows.terminal import noise_sent_to, say
from grpo.suite import Suite, SuiteFile

_POLL_SECONDS = 1.0


def main(suite: str, again: bool) -> None:
    settings = SuiteFile(suite, Path.cwd()).suite
    history = History(Path(settings.output))
    with history.locked(), writing_to(history.path):
        (log := history.path / "flow.log").write_text("")
    say(f"Running {len(settings.cases)} case(s) in {history.path}.")
    with PrefectSession() as prefect, noise_sent_to(log) as terminal, _showing(history, settings, terminal):
        from flows.nightly import nightly

        verdict = prefect.run(lambda: nightly(suite, again))
    say(verdict)


@contextmanager
def _showing(history: History, suite: Suite, terminal: TextIO) -> Iterator[None]:
    """Prints each result as it appears in the suite's folder."""

    def latest() -> list[str]:
        results = (night.result(case.name) for night in history.nights()[-1:] for case in suite.cases)
        return [f"{result.night} {result.attempt}\n{in_words(result)}" for result in results if result]

    shown, done = set(latest()), threading.Event()

    def watch() -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(_POLL_SECONDS)
            for text in [text for text in latest() if text not in shown]:
                shown.add(text)
                say(text.partition("\n")[2], file=terminal)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
