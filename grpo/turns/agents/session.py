"""The user's agent, as one episode has it in a process of its own. Its endpoint runs beside it."""

import asyncio
import inspect
import json
import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from grpo.clock import awake, new_event_loop
from grpo.config.user_code import Definition, digest, ending_forks, find
from grpo.data.problems import Row
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.agents.clients import Clients, before_the_import
from grpo.turns.agents.endpoint import Endpoint, Response
from grpo.turns.agents.requests import CONTEXT_TOO_LONG, TOO_MANY_TURNS, ChatRequest
from grpo.turns.calls import Schemas
from grpo.turns.exchange import Answer, Question, Reset, Respond
from grpo.turns.session import failure_of, named_arguments, overran, seed_everything

# What frameworks raise when the model, and not the agent's code, is at fault.
_OF_THE_MODEL = {"ModelBehaviorError", "MaxTurnsExceeded", "LengthFinishReasonError", "GraphRecursionError"}
_OF_THE_MODEL |= {"UnexpectedModelBehavior", "UsageLimitExceeded"}
_Event = tuple[Answer | EnvironmentFailed, Response]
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
        self._rows: SimpleQueue[Row] = SimpleQueue()
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._passed_over: list[_Event] = []
        self._awaited: Response = Response()

    def host(self, serve: Callable[[], None]) -> None:
        """The agent gets the main thread, where the signals reach it that a library such as math-verify relies on."""
        (server := threading.Thread(target=serve)).start()
        self._play(self._rows.get())
        server.join()

    def answer(self, question: Question, seed: int, expected: str | None = None) -> Answer:
        """With the agent's next request, or its result. In a replay, it is given the digest of the recorded one."""
        seed_everything(seed)
        if isinstance(question, Reset):
            self._endpoint, earlier = Endpoint(self._submit), []
            self._clients.point_at(self._endpoint)
            self._rows.put({"seed": seed % 2**31} | question.row)
        elif isinstance(question, Respond):
            response, earlier = json.loads(question.response), self._refusals()
            self._is_at_a_limit = response.get("error", {}).get("code") in (CONTEXT_TOO_LONG, TOO_MANY_TURNS)
            self._awaited.set_result(response)
        else:
            return Answer([])
        if (event := self._next_event(expected)) is None:
            since = [why.rstrip(".") for why in self._refusals() if why not in earlier]
            refused = f". Meanwhile a request was refused: {since[0]}" if since else ""
            return Answer([], failure=f"the agent made no valid request, and {overran(self._seconds)}{refused}")
        self._passed_over.remove(event)
        outcome, self._awaited = event
        if isinstance(outcome, EnvironmentFailed):
            raise outcome
        return replace(outcome, refusals=self._refusals())

    def _refusals(self) -> list[str]:
        return sorted(self._endpoint.refusals.copy())  # A copy, as the endpoint's threads add to it.

    def _next_event(self, expected: str | None) -> _Event | None:
        """Parallel requests may come in another order than they did, as a replay answers at once."""
        deadline = awake() + self._seconds
        while not (fitting := [one for one in self._passed_over if expected in (None, digest(one[0]))]):
            if awake() > deadline or any(not isinstance(one, Answer) or one.is_done for one, _ in self._passed_over):
                return next(iter(self._passed_over), None)
            with suppress(Empty):
                self._passed_over.append(self._events.get(timeout=0.25))
        return fitting[0]

    def _submit(self, request: ChatRequest) -> Response:
        self._events.put((Answer([], request=json.dumps(asdict(request))), response := Response()))
        return response

    def _play(self, row: Row) -> None:
        outcome: Answer | EnvironmentFailed
        try:
            with ending_forks():
                outcome = Answer([], _as_reward(self._result(row)), is_done=True)
        except EnvironmentFailed as failure:
            outcome = failure
        except BaseException as error:
            kinds = _kinds_of(error)
            if self._is_at_a_limit or kinds & {*_OF_THE_MODEL, CONTEXT_TOO_LONG, TOO_MANY_TURNS}:
                print(failure_of("The agent gets the reward 0, as it", error, __file__), file=sys.stderr)
                outcome = Answer([], 0.0, is_done=True, errors=1)
            elif "APITimeoutError" in kinds:
                outcome = Answer(
                    [], failure="the agent's own client did not wait for the model. Give it `timeout=None`"
                )
            else:
                outcome = EnvironmentFailed(f"{failure_of('the agent', error, __file__)}{_ADVICE}")
        self._events.put((outcome, Response()))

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


def _kinds_of(error: BaseException) -> set[str]:
    """The names of its classes and its error code, with those of the exceptions that it wraps."""
    wrapped = [*getattr(error, "exceptions", ()), *filter(None, [error.__cause__])]
    own = {*(kind.__name__ for kind in type(error).__mro__), str(getattr(error, "code", ""))}
    return own.union(*map(_kinds_of, wrapped))


def _as_reward(returned: Any) -> float | None:
    if returned is not None and not (hasattr(returned, "__float__") and math.isfinite(returned)):
        raise EnvironmentFailed(f"the agent returned {returned!r:.100}, which is neither a finite number nor None.")
    return None if returned is None else float(returned)
