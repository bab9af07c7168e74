import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import TextIO

from checkpoints.files import writing_to
from checkpoints.nightly.history import History
from checkpoints.nightly.summary import in_words
from flows.embedded import PrefectSession
from flows.terminal import noise_sent_to, say
from grpo.config.suite import Suite, SuiteFile
from grpo.errors import BadInput, NightFailed

_POLL_SECONDS = 1.0


def main(suite: str, again: bool, case: str | None) -> None:
    settings = SuiteFile(suite, Path.cwd()).suite
    history = History(Path(settings.output))
    with history.locked(), writing_to(history.path):
        (log := history.path / "flow.log").write_text("")
    say(f"Running {1 if case else len(settings.cases)} case(s) in {history.path}.")
    with PrefectSession() as prefect, noise_sent_to(log) as terminal, _showing(history, settings, terminal):
        from flows.nightly import nightly

        try:
            verdict = prefect.run(lambda: nightly(suite, again, case))
        except KeyboardInterrupt:
            raise NightFailed("Interrupted. With --again, the night goes on from this case.") from None
    say(verdict)


@contextmanager
def _showing(history: History, suite: Suite, terminal: TextIO) -> Iterator[None]:
    """Prints each result as it appears in the suite's folder."""

    def latest() -> list[str]:
        results = []
        for night, case in product(history.nights()[-1:], suite.cases):
            with suppress(BadInput):  # The flow says so.
                results.append(night.result(case.name))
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
