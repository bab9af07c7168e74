"""The user's tools and environment, as one episode has them in a process of its own."""

import inspect
import math
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from grpo.clock import awake, new_event_loop
from grpo.config.user_code import Definition, ending_forks, find, without_keys, without_secrets
from grpo.data.problems import Row
from grpo.errors import BadInput, EnvironmentFailed, SandboxUnavailable, some_of
from grpo.turns.exchange import CUT, MAX_OBSERVATION_CHARACTERS, Answer, Question, Reset, Step, ToolCall, UseTools
from grpo.turns.tools import Tool, as_observation, error_text

_RESET, _STEP = "the environment's `reset`", "the environment's `step`"


class _TimeIsUp(BaseException):
    """No `except Exception` of the user's catches it."""


class Session:
    def __init__(self, tools: list[Definition], environment: Definition | None, seconds: float) -> None:
        """It makes no environment yet, so that each episode's process can start as a copy of this one."""
        self.tools = {tool.function: Tool(tool.function, find(tool)) for tool in tools}
        self._class, self._seconds = environment and _environment_class(environment), seconds
        self._args = environment.arguments if environment else {}
        self._environment: Any = None
        self._loop: Any = None

    def answer(self, question: Question, seed: int) -> Answer:
        """Raises `EnvironmentFailed`."""
        random.seed(seed)
        if "numpy" in sys.modules:  # Or every episode would draw what the process that it was copied from would.
            sys.modules["numpy"].random.seed(seed % 2**32)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed)
        if isinstance(question, UseTools):
            results = [self._use(call) for call in question.calls]
            return Answer([_bounded(text) for text, _ in results], errors=sum(failed for _, failed in results))
        method = asked_of(question)
        try:
            with self._limited():
                return self._play(question, seed)
        except _TimeIsUp:
            return Answer([], failure=f"{method} {overran(self._seconds)}")
        except EnvironmentFailed:
            raise
        except BaseException as error:
            own = traceback.format_list(
                [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
            )
            raise EnvironmentFailed(
                without_secrets(f"{method} raised {type(error).__name__}: {error}\n{''.join(own)}".rstrip())
            ) from None

    def _use(self, call: ToolCall) -> tuple[str, bool]:
        if call.flaw:
            return f"Error: the tool call cannot be read, as {call.flaw}.", True
        if call.name not in self.tools:
            return f"Error: there is no tool `{call.name}`. There are: {some_of(self.tools, 100)}.", True
        try:
            with self._limited():
                result = self._awaited(self.tools[call.name](call.arguments))
                return as_observation(result, f"the tool `{call.name}`"), False
        except EnvironmentFailed:
            raise
        except SandboxUnavailable as fault:  # It is no fault of the model's, to be shown to it.
            raise EnvironmentFailed(f"the tool `{call.name}` has failed. {fault}") from None
        except _TimeIsUp:
            return f"Error: the tool {overran(self._seconds)}.", True
        except BaseException as error:
            return without_keys(f"Error: {error_text(error)}"), True

    def _play(self, question: Question, seed: int) -> Answer:
        if isinstance(question, Reset):
            assert self._class
            self._environment = self._class(**self._args)
            reset = self._environment.reset
            opening = self._awaited(reset(**_arguments(reset, {"seed": seed % 2**31} | question.row)))
            has_info = isinstance(opening, tuple) and len(opening) == 2 and isinstance(opening[1], dict)
            return Answer([_observation(opening[0] if has_info else opening, _RESET)])
        if isinstance(question, Step):
            return _outcome(self._awaited(self._environment.step(question.action)))
        self._awaited(getattr(self._environment, "close", int)())
        return Answer([])

    def _awaited(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        import asyncio

        self._loop = self._loop or new_event_loop()
        return self._loop.run_until_complete(asyncio.wait_for(result, None))

    @contextmanager
    def _limited(self) -> Iterator[None]:
        """Code that outlasts this is killed with its process."""
        signal.signal(signal.SIGALRM, partial(_on_alarm, awake() + self._seconds))
        signal.setitimer(signal.ITIMER_REAL, self._seconds)
        try:
            with ending_forks():
                yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def asked_of(question: Question) -> str:
    return "a tool" if isinstance(question, UseTools) else f"the environment's `{type(question).__name__.lower()}`"


def overran(seconds: float) -> str:
    return f"did not return within {seconds:g} s"


def _on_alarm(deadline: float, *_: object) -> None:
    if (left := deadline - awake()) <= 0:
        raise _TimeIsUp
    signal.setitimer(signal.ITIMER_REAL, left)  # The process was suspended meanwhile.


def _environment_class(definition: Definition) -> Callable[..., Any]:
    made, name = find(definition), definition.function
    for method in ("reset", "step") if inspect.isclass(made) else ():
        if not callable(getattr(made, method, None)):
            raise BadInput(f"The environment `{name}` has no method {method}.")
    try:
        inspect.signature(made).bind(**definition.args)
    except TypeError as error:
        raise BadInput(f"`environment.args` do not fit `{name}`: {error}.") from None
    return made


def _arguments(reset: Callable[..., Any], offered: Row) -> Row:
    parameters = inspect.signature(reset).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in offered]:
        raise EnvironmentFailed(f"{_RESET} needs `{some_of(missing)}`, but the row has only {some_of(offered, 10)}.")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    return {name: value for name, value in offered.items() if takes_all or name in named}


def _outcome(returned: Any) -> Answer:
    """Of ours, of Gym's with `info` after it, or of Gymnasium's, which has two flags before that."""
    if not isinstance(returned, tuple | list) or len(returned) not in (3, 4, 5):
        raise EnvironmentFailed(f"{_STEP} must return (observation, reward, done), and returned {returned!r:.200}.")
    observation, reward, *flags = returned if len(returned) == 3 else returned[:-1]
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise EnvironmentFailed(f"{_STEP} returned the reward {reward!r:.100}, which is no finite number.")
    if any(flag not in (True, False) for flag in flags):
        raise EnvironmentFailed(f"{_STEP} returned {flags[0]!r:.100} for `done`, which is neither true nor false.")
    return Answer([_observation(observation, _STEP)], float(reward), any(flags))


def _observation(value: Any, giver: str) -> str:
    return "" if value is None else _bounded(as_observation(value, giver))


def _bounded(text: str) -> str:
    half = MAX_OBSERVATION_CHARACTERS // 2
    kept = text if len(text) <= 2 * half else text[:half] + CUT + text[-half:]
    return kept.encode(errors="replace").decode()
