"""A process that has imported the user's tools and environment, and forks a copy of itself for each episode.

So an episode starts in milliseconds, shares no state with another, and can be killed with all that it has started.
"""

import faulthandler
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from gpu.processes.reaper import fork_under_reaper, stop_reaper
from grpo.config.user_code import hide_main_module
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.session import Session


def main(descriptor: int) -> None:
    """It is sent None to start an episode's process, and a pid to end one."""
    fork_under_reaper()
    hide_main_module()
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    control = Connection(descriptor)
    try:
        session = Session(*control.recv())
    except BadInput as error:
        control.send(error)
        return
    control.send({name: tool.schema for name, tool in session.tools.items()})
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


def _serve(session: Session, line: Connection) -> NoReturn:
    try:
        for number in (signal.SIGTERM, signal.SIGCHLD):  # The user's file may have set handlers at its import.
            signal.signal(number, signal.SIG_DFL)
        fork_under_reaper()
        os.set_inheritable(line.fileno(), False)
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
