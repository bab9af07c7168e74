"""The sandbox, for your own rewards and tools. `docs/code.md` describes it."""

from typing import NamedTuple

from grpoflow._internals import internal


class Result(NamedTuple):
    status: int
    """The exit status, which is 0 only if the program has ended well."""
    stdout: str
    stderr: str
    limit: str | None
    """The limit that it was stopped at: time, threads, files or output."""


def run(source: str, stdin: str = "", *, seconds: float = 5.0, megabytes: int = 1024) -> Result:
    """Runs Python source as a script. It raises only if the sandbox itself cannot start."""
    programs = internal("grpo.sandbox.programs")
    return Result(**vars(programs.run(source, stdin, programs.Limits(seconds, megabytes))))
