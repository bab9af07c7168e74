"""grpoflow from Python. `docs/python.md` describes it.

The work is done in a process of its own, so this package imports none of the others. Their names, such as `tasks`,
may well be those of the caller's own modules.
"""

from grpoflow import rewards, sandbox
from grpoflow.commands import check, evaluate, publish, resume, train
from grpoflow.errors import BadInput, Error, Failed, Paused
from grpoflow.run import Run, open

__all__ = [
    "BadInput",
    "Error",
    "Failed",
    "Paused",
    "Run",
    "check",
    "evaluate",
    "open",
    "publish",
    "resume",
    "rewards",
    "sandbox",
    "train",
]
