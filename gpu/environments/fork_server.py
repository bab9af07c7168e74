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

from gpu.processes.supervisor import die_with_parent
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.session import Session


def main(descriptor: int) -> None:
    """It is sent None to start an episode's process, and a pid to end one."""
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    control = Connection(descriptor)
    try:
        session = Session(*control.recv())
    except BadInput as error:
        control.send(error)
        return
    control.send({name: tool.schema for name, tool in session.tools.items()})
    children: set[int] = set()
    try:
        while True:
            if pid := control.recv():
                children.remove(pid)
                control.send(_end(pid))
                continue
            with Connection(recv_handle(control)) as line:
                if not (pid := os.fork()):
                    control.close()
                    _serve(session, line)
            os.setpgid(pid, pid)
            children.add(pid)
            control.send(pid)
    finally:
        for pid in children:
            _end(pid)


def _serve(session: Session, line: Connection) -> NoReturn:
    try:
        die_with_parent()
        os.set_inheritable(line.fileno(), False)
        own = os.getpid()
        while True:
            try:
                answer: object = session.answer(*line.recv())
            except EnvironmentFailed as error:
                answer = error
            if os.getpid() != own:  # The user's code has forked, and returned twice.
                break
            line.send(answer)
    finally:
        os._exit(0)


def _end(pid: int) -> int:
    """Returns its exit status. Until it is waited for here, its pid cannot become another's."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(int(sys.argv[1]))
    os._exit(0)  # The user's file may have started threads that never end.
