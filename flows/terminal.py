"""Output for people. What users and models wrote is shown, and never obeyed by the terminal."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from gpu.processes.streams import forgiving_stream

if TYPE_CHECKING:
    from grpo.algorithm.rollouts import Score

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def say(*lines: str, file: TextIO | None = None) -> None:
    """When the reader has gone, as after `| head` or with a closed terminal, the command goes on without it."""
    try:
        print(printable("\n".join(lines)), file=file, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), (file or sys.stdout).fileno())


def open_missing_streams() -> None:
    """After `>&-`, the next file that is opened would take their place, and get all that is printed."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115


def table(rows: list[tuple[str, str]]) -> list[str]:
    width = max(len(name) for name, _ in rows) + 2
    return [name.ljust(width) + text.replace("\n", "\n" + " " * width) for name, text in rows]


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def scores(score: "Score") -> str:
    """The total, and its parts if it has several."""
    parts = ", ".join(f"{label} {'none' if value is None else f'{value:.3g}'}" for label, value in score.parts.items())
    return ("no score" if score.total is None else f"{score.total:.3g}") + (
        f" ({parts})" if len(score.parts) > 1 else ""
    )


@contextmanager
def noise_sent_to(log: Path) -> Iterator[TextIO]:
    """Sends all that this process prints to `log`, and yields what was the standard output."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log.open("ab") as target, forgiving_stream(saved[1]) as terminal:
        for descriptor in saved:
            os.dup2(target.fileno(), descriptor)
        try:
            yield terminal
        finally:
            for stream in (terminal, sys.stdout, sys.stderr):
                with suppress(OSError):  # The log's disk may be full.
                    stream.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
