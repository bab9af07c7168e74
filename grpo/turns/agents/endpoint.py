"""One episode's HTTP server, on loopback and with a key of its own.

It reads one request at a time, in the order in which they have connected, so that parallel ones keep their order.
"""

import json
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from grpo.turns.agents.requests import ChatRequest, Refusal, read_request
from grpo.turns.agents.responses import MODEL, as_events

Response = Future[dict[str, Any]]
"""A chat completion, or an error."""
_MOST_BYTES = 2**24
_MOST_WARNINGS = 8


@dataclass(eq=False)
class _Undelivered:
    request: ChatRequest
    response: Response
    client: socket.socket

    @property
    def is_abandoned(self) -> bool:
        try:
            return not self.client.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


class Endpoint(ThreadingTCPServer):
    request_queue_size, daemon_threads = 1024, True

    def __init__(self, submit: Callable[[ChatRequest], Response]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_address[1]}/v1", f"sk-{secrets.token_hex(24)}"
        self._submit, self._undelivered = submit, list[_Undelivered]()
        self.has_read, self.refusals = threading.Event(), set[str]()
        threading.Thread(target=partial(self.serve_forever, poll_interval=3600), daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self.has_read = has_read = threading.Event()
        super().process_request(request, client_address)
        has_read.wait()

    def response_to(self, request: ChatRequest, client: socket.socket) -> dict[str, Any]:
        """A client that has lost patience and asks again, as during a pause, gets the reply that it has missed."""
        client.setblocking(False)
        missed = next((one for one in [*self._undelivered] if one.request == request and one.is_abandoned), None)
        if missed:
            self._undelivered.remove(missed)
        self._undelivered.append(
            own := _Undelivered(request, missed.response if missed else self._submit(request), client)
        )
        self.has_read.set()
        response = own.response.result()
        if not own.is_abandoned:
            self._undelivered.remove(own)
            client.setblocking(True)
        return response


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 5

    def handle(self) -> None:
        has_read = self.server.has_read
        try:
            with suppress(OSError):  # The client has gone.
                super().handle()
        finally:
            has_read.set()

    def do_GET(self) -> None:
        try:
            self._answer()
        except Refusal as refusal:
            if len(self.server.refusals) < _MOST_WARNINGS:
                self.server.refusals.add(str(refusal))
            self._send(refusal.status, json.dumps(refusal.body))

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The journal has every exchange."""

    def _answer(self) -> None:
        route, size = (self.command, self.path.partition("?")[0]), self.headers.get("Content-Length", "0")
        if not (size.isdecimal() and len(size) < 10 and int(size) <= _MOST_BYTES):
            raise Refusal(f"A request may have {_MOST_BYTES:,} bytes.", status=413)
        content, key = self.rfile.read(int(size)), self.headers.get("Authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(key.encode(), self.server.key.encode()):
            raise Refusal("That is not this episode's key, which is in OPENAI_API_KEY.", None, "invalid_api_key", 401)
        if route == ("GET", "/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "grpoflow"}
            self._send(200, json.dumps({"object": "list", "data": [model]}))
        elif route == ("POST", "/v1/chat/completions"):
            self._complete(content)
        else:
            raise Refusal(f"There is no {route[1][:100]}. Have the agent use /v1/chat/completions.", status=404)

    def _complete(self, content: bytes) -> None:
        try:
            request = read_request(body := json.loads(content))
        except (ValueError, RecursionError):
            raise Refusal("The request is no JSON, or is nested too deeply.") from None
        completion = self.server.response_to(request, self.connection)
        if body.get("stream") and "error" not in completion:
            options = body.get("stream_options")
            events = as_events(completion, with_usage=isinstance(options, dict) and bool(options.get("include_usage")))
            self._send(200, events, "text/event-stream")
        else:
            self._send(400 if "error" in completion else 200, json.dumps(completion))

    def _send(self, status: int, text: str, kind: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content := text.encode())))
        self.end_headers()
        self.wfile.write(content)
