"""One episode's HTTP server, on loopback and with a key of its own.

It takes one request at a time, in the order in which they have connected. So parallel requests repeat in that order.
"""

import json
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer
from typing import Any

from grpo.turns.agents.requests import ChatRequest, Refusal, read_request
from grpo.turns.agents.responses import MODEL, as_events

_MOST_BYTES = 2**24


class Endpoint(TCPServer):
    request_queue_size = 1024

    def __init__(self, complete: Callable[[ChatRequest], dict[str, Any]]) -> None:
        """`complete` waits for the policy, and returns a chat completion or an error."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key = f"http://127.0.0.1:{self.server_address[1]}/v1", f"sk-{secrets.token_hex(24)}"
        self._complete = complete
        self._latest: tuple[ChatRequest, dict[str, Any]] | None = None
        threading.Thread(target=partial(self.serve_forever, poll_interval=3600), daemon=True).start()

    def completion_for(self, request: ChatRequest, *, is_retry: bool) -> dict[str, Any]:
        """A client that has lost patience, as with a paused episode, gets the reply that it has missed."""
        if not (is_retry and self._latest and self._latest[0] == request):
            self._latest = request, self._complete(request)
        return self._latest[1]


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 5

    def do_GET(self) -> None:
        with suppress(OSError):  # The client has gone.
            try:
                self._answer()
            except Refusal as refusal:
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
        is_retry = self.headers.get("X-Stainless-Retry-Count", "0") != "0"
        completion = self.server.completion_for(request, is_retry=is_retry)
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
