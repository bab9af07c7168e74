"""What can go wrong, sorted by whether trying again can help."""

import difflib
from collections.abc import Iterable


class PermanentError(Exception):
    """It would happen again, so the run stops at once. Every other exception is worth a retry."""


class BadInput(PermanentError):
    """The user has to change a recipe, a file or an argument. Exit status 2."""


class SandboxUnavailable(BadInput):
    """This machine cannot start the sandbox for a model's programs."""


class RewardFailed(PermanentError):
    """A reward function raised, or returned something that is no score."""


class EnvironmentFailed(PermanentError):
    """The environment raised or lost too many episodes, or it or a tool returned something of the wrong form."""


class UnsoundStep(PermanentError):
    """The step's rollouts must not reach the weights, now or in a retry."""


class RefitFailed(PermanentError):
    """The generator does not hold the trainer's weights after a refit."""


class StorageFailed(PermanentError):
    """The disk is full, the quota is spent, or the folder cannot be written."""


class FolderLost(StorageFailed):
    """The folder that this process has locked was deleted or moved."""


class RunCancelled(PermanentError):
    """The user has cancelled the run in Prefect's UI."""


class Damaged(PermanentError):
    """A checkpoint, journal entry or model folder is not whole."""


class GateFailed(PermanentError):
    """A gate of `stop_if` has stopped the run."""


class TimeSpent(PermanentError):
    """The run has taken longer than `recovery.timeouts.run`."""


class NeverScheduled(PermanentError):
    """The cluster did not grant the nodes within `cluster.wait_seconds`."""


class NightFailed(PermanentError):
    """A case of a nightly suite did not pass."""


class Unavailable(Exception):
    """A service that the user asked for does not answer just now."""


class MicrobatchTooLarge(Exception):
    """One of several ranks is out of memory. The others are stuck in the pass, so all start again with half as much."""


class TimeLimit(Exception):
    """The allocation has reached its time limit."""


class Paused(BaseException):
    """The job that the flow runs in is about to end. Exit status 75. No task takes this for a fault."""


class RetriesSpent(PermanentError):
    """A fault of the passing kind that did not pass."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, or an empty string if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""


def some_of(names: Iterable[str], shown: int = 3) -> str:
    ordered = sorted(names)
    rest = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(ordered[:shown]) + rest
