"""Finds a row's tests, in the shapes of HumanEval, MBPP and the contest sets."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from grpo.errors import some_of
from grpo.sandbox.programs import UnitTests

# In this order, the first that a row has holds its tests.
_COLUMNS = ("test_list", "input_output", "test_cases", "tests", "test", "unit_tests")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")
_DEFINED = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)


class Exchange(NamedTuple):
    stdin: str
    stdout: str


Tests = UnitTests | list[Exchange]


def tests_in(row: Mapping[str, Any], column: str | None = None) -> Tests:
    """Raises `ValueError`."""
    row = {name: value for name, value in row.items() if value is not None}
    if column or (column := next((name for name in _COLUMNS if row.get(name)), None)):
        found = _parsed(row.get(column))
    elif any(name in row for name in _CONTEST_COLUMNS):
        found = [case for name in _CONTEST_COLUMNS if row.get(name) for case in _listed(_parsed(row[name]))]
    else:
        found = row if "inputs" in row else _parsed(row.get("answer"))
    if not found:
        wanted = f"`{column}`" if column else f"any of {', '.join(_COLUMNS)} or `answer`"
        raise ValueError(f"the row has no tests in {wanted}. It has {some_of(row, 12)}")
    if isinstance(found, str) or (isinstance(found, list) and all(isinstance(test, str) for test in found)):
        return _unit_tests([found] if isinstance(found, str) else found, row)
    if isinstance(found, Mapping) and found.get("fn_name"):
        return _calls(found["fn_name"], _listed(found))
    if not (cases := _listed(found)):
        raise ValueError("the row has no tests, as its list of inputs is empty")
    return [Exchange(_text(case["input"]), _text(case["output"])) for case in cases]


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its tests look like JSON, and are not: {error}") from None
    return value


def _listed(cases: Any) -> list[Mapping[str, Any]]:
    if isinstance(cases, Mapping):
        inputs, outputs = (cases.get(f"{name}s", cases.get(name)) for name in ("input", "output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ValueError("its tests need a list of `inputs`, and as many `outputs`")
        return [{"input": given, "output": due} for given, due in zip(inputs, outputs, strict=True)]
    if not isinstance(cases, list) or not all(isinstance(c, Mapping) and {"input", "output"} <= {*c} for c in cases):
        raise ValueError("its tests are neither Python code, nor pairs of `input` and `output`")
    if any(case.get("testtype", "stdin") != "stdin" for case in cases):
        raise ValueError("its tests call a function, and do not name it in `fn_name`")
    return cases


def _text(value: Any) -> str:
    """APPS has some as a list of lines."""
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _unit_tests(tests: list[str], row: Mapping[str, Any]) -> UnitTests:
    setup = "\n".join([*row.get("test_imports", ()), row.get("test_setup_code", "")])
    for code in (setup, *tests):
        try:
            tree = ast.parse(code)
        except (SyntaxError, ValueError, RecursionError) as error:
            raise ValueError(f"its tests are no Python code: {error}") from None
        if "unittest.TestCase" in code:
            raise ValueError("its tests are written for unittest. Write them as asserts, or as `test_` functions")
        if code in tests and not any(isinstance(node, ast.Call | ast.Assert) for node in ast.walk(tree)):
            raise ValueError(f"the test {code[:80]!r} checks nothing")
    if entry_point := row.get("entry_point"):
        return UnitTests(tests, setup, _stub(row.get("prompt"), entry_point), [entry_point])
    return UnitTests(tests, setup, names=_DEFINED.findall(str(row.get("code", ""))))


def _stub(prompt: object, entry_point: str) -> str:
    if isinstance(prompt, str) and entry_point in _DEFINED.findall(prompt):
        with suppress(SyntaxError):
            ast.parse(prompt)
            return prompt.rstrip() + "\n"
    return ""


def _calls(function: str, cases: list[Mapping[str, Any]]) -> UnitTests:
    """APPS names a function or a method of `Solution`, and wraps some of its outputs in a list."""
    if not (cases and str(function).isidentifier() and all(isinstance(case["input"], list) for case in cases)):
        raise ValueError("with `fn_name`, each of its `inputs` must be a list of arguments")
    setup = f"""
import json, solution
def matches(case):
    case, owner = json.loads(case), solution if hasattr(solution, {function!r}) else solution.Solution()
    found = json.loads(json.dumps(getattr(owner, {function!r})(*case["input"])))
    return case["output"] in (found, [found])
"""
    return UnitTests([f"assert matches({json.dumps(case)!r})" for case in cases], setup)
