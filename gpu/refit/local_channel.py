"""The socket over which a trainer and its colocated engine take turns at their shared bucket."""

import json
import os
import socket
import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from threading import Event

import torch

from gpu.refit import shared_buffer
from gpu.refit.messages import RefitAborted, TensorSpan

_POLL_SECONDS = 0.1


def listen() -> tuple[socket.socket, str]:
    """Listens on an abstract Unix socket, which leaves no file behind."""
    listener, name = socket.socket(socket.AF_UNIX), f"\0grpoflow-refit-{uuid.uuid4().hex}"
    listener.bind(name)
    listener.listen()
    return listener, name


class LocalChannel:
    def __init__(self, connected: socket.socket, aborted: Event) -> None:
        self._connection, self._aborted = Connection(connected.detach()), aborted

    @classmethod
    def accept(cls, listener: socket.socket, aborted: Event) -> "LocalChannel":
        while True:
            _wait_for(listener, aborted)
            connected, _ = listener.accept()
            _, user, _ = struct.unpack("3i", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if user == os.geteuid():
                return cls(connected, aborted)
            connected.close()

    @classmethod
    def connect(cls, name: str, aborted: Event) -> "LocalChannel":
        connected = socket.socket(socket.AF_UNIX)
        with _peer_may_be_gone():
            connected.connect(name)
        return cls(connected, aborted)

    def send(self, bucket: torch.Tensor, spans: list[TensorSpan]) -> None:
        """Returns once the engine has read the tensors. An empty `spans` ends the transfer."""
        shared_buffer.settle(bucket)
        with _peer_may_be_gone():
            self._connection.send_bytes(json.dumps(spans).encode())
        self._next_message()

    def receive(self, bucket: torch.Tensor) -> list[TensorSpan]:
        return [TensorSpan(*span) for span in json.loads(self._next_message())]

    def acknowledge(self) -> None:
        """Tells the trainer that it may overwrite the bucket."""
        with _peer_may_be_gone():
            self._connection.send_bytes(b"")

    def close(self) -> None:
        self._connection.close()

    def _next_message(self) -> bytes:
        _wait_for(self._connection, self._aborted)
        with _peer_may_be_gone():
            return self._connection.recv_bytes()


def _wait_for(readable: socket.socket | Connection, aborted: Event) -> None:
    while not wait([readable], _POLL_SECONDS):
        if aborted.is_set():
            raise RefitAborted


@contextmanager
def _peer_may_be_gone() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise RefitAborted from None
