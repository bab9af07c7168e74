"""A process that runs reward functions. It can be killed at any moment, which is what makes their time limit hard.

Calls run on the main thread, where the signals that a library such as math-verify times itself with can reach it.
"""

import faulthandler
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from gpu.processes.reaper import fork_under_reaper
from grpo.clock import new_event_loop
from grpo.config.user_code import Definition, ending_forks, hide_main_module
from grpo.errors import BadInput
from grpo.rewards.functions import load
from grpo.rewards.results import Failure, failure_of, outcome_of, with_log_hooks


class Request(NamedTuple):
    number: int
    label: str
    arguments: dict[str, Any]
    scores: int | None
    """How many are due in a list. None for a single one."""
    seconds: float


def timed_out(seconds: float) -> Failure:
    return Failure("timeout", f"did not return within its `timeout` of {seconds:g} s")


def main(descriptor: int) -> None:
    fork_under_reaper()
    hide_main_module()
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    definitions: list[Definition] = connection.recv()
    try:
        loaded = {definition.label: load(definition) for definition in definitions}
    except BadInput as error:
        connection.send(error)
        return
    connection.send({label: signature for label, (_, signature) in loaded.items()})
    functions = {label: function for label, (function, _) in loaded.items()}
    if all(signature.is_async for _, signature in loaded.values()):
        _serve_together(connection, functions)
    else:
        _serve_in_turn(connection, functions)


def _serve_in_turn(connection: Connection, functions: dict[str, Callable[..., Any]]) -> None:
    loop = None
    while True:
        request: Request = connection.recv()
        arguments, logged = with_log_hooks(request.arguments, request.scores)
        try:
            with ending_forks():
                returned = functions[request.label](**arguments)
                if inspect.isawaitable(returned):  # An async function behind a plain decorator.
                    loop = loop or new_event_loop()
                    returned = loop.run_until_complete(returned)
            outcome = outcome_of(returned, request.scores, logged)
        except BaseException as error:
            outcome = failure_of(error)
        connection.send((request.number, outcome))


def _serve_together(connection: Connection, functions: dict[str, Callable[..., Any]]) -> None:
    import asyncio

    async def answer(request: Request) -> None:
        arguments, logged = with_log_hooks(request.arguments, request.scores)
        limit = asyncio.timeout(request.seconds)
        try:
            async with limit:
                with ending_forks():
                    returned = await functions[request.label](**arguments)
            connection.send((request.number, outcome_of(returned, request.scores, logged)))
        except BaseException as error:
            connection.send((request.number, timed_out(request.seconds) if limit.expired() else failure_of(error)))

    def receive() -> None:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(answer(connection.recv()), loop)
        finally:
            os._exit(0)

    loop = new_event_loop()
    asyncio.set_event_loop(loop)
    threading.Thread(target=receive, daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    # By its proper name, under which requests are pickled.
    from gpu.scorers import runner

    with suppress(EOFError):
        runner.main(int(sys.argv[1]))
    sys.stdout.flush()
    os._exit(0)  # The user's file may have started threads that never end.
