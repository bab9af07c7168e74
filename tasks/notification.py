"""Tells people through a Prefect notification block."""

import importlib
from typing import Any

from prefect import get_run_logger
from prefect.blocks.abstract import NotificationBlock
from prefect.blocks.core import Block

from grpo.errors import BadInput

# Discord drops a message of over 2,000, and the subject is sent a second time as its title.
_MOST_CHARACTERS = 1700
_LONGEST_SUBJECT = 250


def load_block(name: str | None) -> Any:
    if name is None:
        return None
    importlib.import_module("prefect.blocks.notifications")  # Prefect knows only the kinds that were imported.
    try:
        block = Block.load(name)
    except (ValueError, KeyError) as error:
        raise BadInput(f"`notify`: the Prefect server has no block {name} that can be used here. {error}") from None
    if not isinstance(block, NotificationBlock):
        raise BadInput(f"`notify`: {name} is no notification block.")
    return block


def notify(block: Any, subject: str, body: str) -> None:
    try:
        if block:
            with block.raise_on_failure():
                block.notify(f"{subject}\n{body}"[:_MOST_CHARACTERS], subject[:_LONGEST_SUBJECT])
    except Exception as error:  # It must not hide what it was to report.
        get_run_logger().warning("The notification was not sent: %s", type(error).__name__)
