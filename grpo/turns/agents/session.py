"""The user's agent, as one episode has it in a process of its own. It runs in a thread, beside its endpoint."""

import asyncio
import inspect
import json
import math
import threading
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from grpo.clock import awake, new_event_loop
from grpo.config.user_code import Definition, ending_forks, find
from grpo.data.problems import Row
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.agents.clients import Clients, before_the_import
from grpo.turns.agents.endpoint import Endpoint
from grpo.turns.agents.requests import CONTEXT_TOO_LONG, TOO_MANY_TURNS, ChatRequest
from grpo.turns.calls import Schemas
from grpo.turns.exchange import Answer, Question, Reset, Respond
from grpo.turns.session import failure_of, named_arguments, overran, seed_everything

# What frameworks raise when the model, and not the agent's code, is at fault.
_OF_THE_MODEL = {"ModelBehaviorError", "MaxTurnsExceeded", "LengthFinishReasonError", "GraphRecursionError"}
_OF_THE_MODEL |= {"UnexpectedModelBehavior", "UsageLimitExceeded"}
_ADVICE = "\nIf a reply of the model can cause that, catch it in the agent and return a reward."


class AgentSession:
    def __init__(self, agent: Definition, seconds: float) -> None:
        before_the_import()
        self._function, self._args, self._seconds = find(agent), agent.arguments, seconds
        try:
            inspect.signature(self._function).bind_partial(None, **self._args)
        except TypeError as error:
            raise BadInput(
                f"The agent `{agent.function}` must take a client first, and then `agent.args`: {error}."
            ) from None
        self.schemas: Schemas = {}
        self._clients, self._is_at_a_limit = Clients(), False
        self._events: SimpleQueue[Answer | EnvironmentFailed] = SimpleQueue()
        self._responses: SimpleQueue[dict[str, Any]] = SimpleQueue()

    def answer(self, question: Question, seed: int) -> Answer:
        """With the agent's next request, or its result. Raises `EnvironmentFailed`."""
        seed_everything(seed)
        if isinstance(question, Reset):
            self._clients.point_at(Endpoint(self._complete))
            threading.Thread(target=self._play, args=[{"seed": seed % 2**31} | question.row], daemon=True).start()
        elif isinstance(question, Respond):
            self._responses.put(json.loads(question.response))
        else:
            return Answer([])
        deadline = awake() + self._seconds
        while awake() < deadline:
            with suppress(Empty):
                if isinstance(event := self._events.get(timeout=0.25), EnvironmentFailed):
                    raise event
                return event
        return Answer([], failure=f"the agent made no request, and {overran(self._seconds)}")

    def _complete(self, request: ChatRequest) -> dict[str, Any]:
        self._events.put(Answer([], request=json.dumps(asdict(request))))
        response = self._responses.get()
        self._is_at_a_limit = response.get("error", {}).get("code") in (CONTEXT_TOO_LONG, TOO_MANY_TURNS)
        return response

    def _play(self, row: Row) -> None:
        try:
            with ending_forks():
                self._events.put(Answer([], _as_reward(self._result(row)), is_done=True))
        except EnvironmentFailed as failure:
            self._events.put(failure)
        except BaseException as error:
            if self._is_at_a_limit or _OF_THE_MODEL & {kind.__name__ for kind in type(error).__mro__}:
                self._events.put(Answer([], 0.0, is_done=True, errors=1))
            else:
                self._events.put(EnvironmentFailed(f"{failure_of('the agent', error, __file__)}{_ADVICE}"))

    def _result(self, row: Row) -> Any:
        is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        own_name = next(iter(inspect.signature(self._function).parameters))
        play = partial(self._function, self._clients.of_async if is_async else self._clients.of_plain)
        offered = {name: value for name, value in row.items() if name != own_name} | self._args
        result = play(**named_arguments(play, offered, "the agent"))
        if not inspect.iscoroutine(result):
            return result
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(result)


def _as_reward(returned: Any) -> float | None:
    if returned is not None and not (hasattr(returned, "__float__") and math.isfinite(returned)):
        raise EnvironmentFailed(f"the agent returned {returned!r:.100}, which is neither a finite number nor None.")
    return None if returned is None else float(returned)
