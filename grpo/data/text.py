"""What the readers of text formats share."""

from collections.abc import Iterator
from typing import IO

from grpo.data.problems import Row

MAX_ROW_CHARACTERS = 16_000_000
TOO_LONG = f"it has over {MAX_ROW_CHARACTERS // 10**6} million characters."

NumberedRows = Iterator[tuple[int, Row]]


class BadRow(Exception):
    def __init__(self, number: int, cause: object) -> None:
        super().__init__(cause)
        self.number = number


def lines_of(stream: IO[str]) -> Iterator[str]:
    """Raises `ValueError` at a line that cannot be taken."""
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise ValueError(TOO_LONG)
        # Files that were joined have a byte order mark at each joint.
        yield line if line.isascii() else require_utf8(line).removeprefix("\ufeff")


def require_utf8(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8. Save the file as UTF-8.") from None
    return text
