"""Plays on any OpenEnv server, over its WebSocket protocol. So OpenEnv need not be installed beside grpoflow."""

import json

from websockets.sync.client import connect


class OpenEnv:
    def __init__(self, url: str, action: str, observation: str) -> None:
        """`action` is the field that takes the model's reply, and `observation` the one that the model is shown."""
        self._url, self._action, self._observation = url, action, observation

    def reset(self, seed: int) -> str:
        self._socket = connect(self._url, ping_interval=None)
        return self._ask("reset", {"seed": seed})["observation"][self._observation]

    def step(self, reply: str) -> tuple[str, float, bool]:
        result = self._ask("step", {self._action: reply})
        return result["observation"][self._observation], result["reward"] or 0.0, result["done"]

    def close(self) -> None:
        self._socket.close()

    def _ask(self, kind: str, data: dict) -> dict:
        self._socket.send(json.dumps({"type": kind, "data": data}))
        response = json.loads(self._socket.recv())
        if response["type"] == "error":
            raise RuntimeError(response["data"])
        return response["data"]
