"""A process that has imported the user's tools and environment, and forks a copy of itself for each episode.

So an episode starts in milliseconds, shares no state with another, and can be killed with all that it has started.
"""

import faulthandler
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import TYPE_CHECKING, NoReturn

from gpu.processes.reaper import fork_under_reaper, stop_reaper
from grpo.config.user_code import Definition, hide_main_module
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.session import Session

if TYPE_CHECKING:
    from grpo.turns.agents.session import AgentSession

    _Session = Session | AgentSession


def main(descriptor: int) -> None:
    """It is sent None to start an episode's process, and a pid to end one."""
    fork_under_reaper()
    hide_main_module()
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    control = Connection(descriptor)
    try:
        session = _session(*control.recv())
    except BadInput as error:
        control.send(error)
        return
    control.send(session.schemas)
    while True:
        if pid := control.recv():
            stop_reaper(pid)  # Until it is waited for here, its pid cannot become another's.
            control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        with Connection(recv_handle(control)) as line:
            if not (pid := os.fork()):
                control.close()
                _serve(session, line)
        control.send(pid)


def _session(tools: list[Definition], environment: Definition | None, is_agent: bool, seconds: float) -> "_Session":
    if environment and is_agent:
        from grpo.turns.agents.session import AgentSession  # It imports OpenAI's client, which takes a second.

        return AgentSession(environment, seconds)
    return Session(tools, environment, seconds)


def _serve(session: "_Session", line: Connection) -> NoReturn:
    try:
        for number in (signal.SIGTERM, signal.SIGCHLD):  # The user's file may have set handlers at its import.
            signal.signal(number, signal.SIG_DFL)
        fork_under_reaper()
        os.set_inheritable(line.fileno(), False)
        session.host(partial(_answer_all, session, line))
    finally:
        os._exit(0)


def _answer_all(session: "_Session", line: Connection) -> NoReturn:
    try:
        while True:
            try:
                answer: object = session.answer(*line.recv())
            except EnvironmentFailed as error:
                answer = error
            line.send(answer)
    finally:
        os._exit(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]))
    os._exit(0)  # The user's file may have started threads that never end.
