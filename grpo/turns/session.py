"""The user's tools and environment, as one episode has them in a process of its own."""

import inspect
import math
import random
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from grpo.clock import awake, new_event_loop
from grpo.config.user_code import Definition, ending_forks, find, without_keys, without_secrets
from grpo.data.problems import Row
from grpo.errors import BadInput, EnvironmentFailed, SandboxUnavailable, some_of
from grpo.turns.exchange import CUT, MAX_OBSERVATION_CHARACTERS, Answer, Question, Reset, Step, ToolCall, UseTools
from grpo.turns.tools import Tool, as_observation, error_text

if TYPE_CHECKING:
    from grpo.turns.mcp_tools import McpTool

_RESET, _STEP = "the environment's `reset`", "the environment's `step`"


class _TimeIsUp(BaseException):
    """No `except Exception` of the user's catches it."""


class Session:
    def __init__(self, tools: list[Definition], environment: Definition | None, seconds: float) -> None:
        """It makes no environment yet, so that each episode's process can start as a copy of this one."""
        found = [tool for definition in tools for tool in _tools_in(definition)]
        self.tools = {tool.schema["name"]: tool for tool in found}
        if twice := {tool.schema["name"] for tool in found if self.tools[tool.schema["name"]] is not tool}:
            raise BadInput(f"Two tools have the name {some_of(twice)}.")
        self.schemas = {name: tool.schema for name, tool in self.tools.items()}
        self._class, self._seconds = environment and _environment_class(environment), seconds
        self._args = environment.arguments if environment else {}
        self._environment: Any = None
        self._loop: Any = None

    def host(self, serve: Callable[[], None]) -> None:
        serve()

    def answer(self, question: Question, seed: int, expected: str | None = None) -> Answer:
        """Raises `EnvironmentFailed`."""
        seed_everything(seed)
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
            raise EnvironmentFailed(failure_of(method, error, __file__)) from None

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
            opening = self._awaited(reset(**named_arguments(reset, {"seed": seed % 2**31} | question.row, _RESET)))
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


def seed_everything(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:  # Or every episode would draw what the process that it was copied from would.
        sys.modules["numpy"].random.seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def failure_of(culprit: str, error: BaseException, own_file: str) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != own_file]
    trace = "".join(traceback.format_list(frames))
    return without_secrets(f"{culprit} raised {type(error).__name__}: {error}\n{trace}".rstrip())


def asked_of(question: Question) -> str:
    return "a tool" if isinstance(question, UseTools) else f"the environment's `{type(question).__name__.lower()}`"


def overran(seconds: float) -> str:
    return f"did not return within {seconds:g} s"


def _on_alarm(deadline: float, *_: object) -> None:
    if (left := deadline - awake()) <= 0:
        raise _TimeIsUp
    signal.setitimer(signal.ITIMER_REAL, left)  # The process was suspended meanwhile.


def _tools_in(definition: Definition) -> Sequence["Tool | McpTool"]:
    found: Any = find(definition, lambda value: callable(value) or type(value).__module__.startswith("mcp."))
    client = getattr(sys.modules.get("mcp"), "Client", None)
    if callable(found) and not (client and getattr(found, "__annotations__", {}).get("return") in (client, "Client")):
        return [Tool(definition.function, found)]
    from grpo.turns.mcp_tools import tools_of

    return tools_of(definition.function, found)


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


def named_arguments(function: Callable[..., Any], offered: Row, called: str) -> Row:
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in offered]:
        raise EnvironmentFailed(f"{called} needs `{some_of(missing)}`, but the row has only {some_of(offered, 10)}.")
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
