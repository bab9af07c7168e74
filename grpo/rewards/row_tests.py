"""Finds a row's tests, in the shapes of HumanEval, MBPP and the contest sets."""

import ast
import builtins
import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from grpo.data.problems import Problem
from grpo.errors import BadInput, some_of
from grpo.sandbox.programs import UnitTests

# In this order, the first that a row has holds its tests. MBPP+ has its strong ones in `test`, beside `test_list`.
_COLUMNS = ("input_output", "test_cases", "tests", "test", "unit_tests", "test_list")
_CONTEST_COLUMNS = ("public_tests", "private_tests", "generated_tests")
_LEETCODE_IMPORTS = "from typing import *\nimport bisect, collections, functools, heapq, itertools, math, re\n"
_DEFINED = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)


class IoTest(NamedTuple):
    stdin: str
    stdout: str


Tests = UnitTests | list[IoTest]


def tests_in(row: Mapping[str, Any], column: str | None = None) -> Tests:
    """Raises `ValueError`."""
    usual = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)  # Contests have longer numbers.
    try:
        return _tests_in(row, column)
    finally:
        sys.set_int_max_str_digits(usual)


def require_names_in(problem: Problem, column: str | None) -> None:
    """A model cannot guess what the tests call."""
    tests, prompt = tests_in(problem.row, column), str(problem.messages)
    if isinstance(tests, UnitTests) and tests.names and not any(name in prompt for name in tests.names):
        raise BadInput(
            f"{problem.origin}: its tests call `{some_of(tests.names)}`, which its prompt does not name. "
            "Add a test or the starter code with `data.template`, or set `data.strict: false`."
        )


def _tests_in(row: Mapping[str, Any], column: str | None) -> Tests:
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
    if function := (found.get("fn_name") if isinstance(found, Mapping) else None) or row.get("fn_name"):
        return _calls(function, _listed(found))
    if not (cases := _listed(found)):
        raise ValueError("the row has no tests, as its list of inputs is empty")
    return [IoTest(_text(case["input"]), _text(case["output"])) for case in cases]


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
    if any(case.get("fn_name") or "func" in str([case.get("testtype"), case.get("type")]) for case in cases):
        raise ValueError("its tests call a function. Give them as `inputs` and `outputs`, beside one `fn_name`")
    return cases


def _text(value: Any) -> str:
    """APPS has some as a list of lines."""
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)


def _unit_tests(tests: list[str], row: Mapping[str, Any]) -> UnitTests:
    setup = _text(_parsed(row.get("test_imports", ""))) + "\n" + _text(row.get("test_setup_code", ""))
    entry_point = row.get("entry_point") or None
    stub = _stub(row.get("prompt"), entry_point) if entry_point else ""
    nodes = [
        *ast.walk(_tree(setup + "\n" + stub)),
        *(node for test in tests for node in _test_nodes(test, entry_point)),
    ]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    if lacking := [top for name in imported if (top := name.partition(".")[0]) != "solution" and not find_spec(top)]:
        raise ValueError(f"its tests import {some_of(lacking)}, which is not installed")
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    own = {name for node in nodes for name in _bound_by(node)}
    names = {*_DEFINED.findall(str(row.get("code", "")))} & called | (called - own - {*vars(builtins)})
    return UnitTests(tests, setup, stub, [entry_point] if entry_point else sorted(names), entry_point)


def _tree(code: str) -> ast.Module:
    try:
        return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise ValueError(f"its tests are no Python code: {error}") from None


def _test_nodes(test: str, entry_point: str | None) -> list[ast.AST]:
    nodes = [*ast.walk(tree := _tree(test))]
    if not any(isinstance(node, ast.Call | ast.Assert) for node in nodes):
        raise ValueError(f"the test {test[:80]!r} checks nothing")
    for node in tree.body:
        is_a_test = getattr(node, "name", "").lower().startswith("test") or "TestCase" in ast.dump(node)
        is_plain = isinstance(node, ast.FunctionDef) and len(node.args.args) <= bool(entry_point)
        if is_a_test and not (is_plain and not getattr(node, "decorator_list", ())):
            raise ValueError("its tests need pytest or unittest to run. Write asserts, or plain `test_` functions")
    return nodes


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Import(aliases) | ast.ImportFrom(_, aliases) if getattr(node, "module", "") != "solution":
            return [alias.asname or alias.name for alias in aliases]
    return []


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
def with_numbers(keyed):
    return {{int(key): value for key, value in keyed.items()}} if all(map(str.isdecimal, keyed)) else keyed
def matches(case):
    case, owner = json.loads(case), solution if hasattr(solution, {function!r}) else solution.Solution()
    arguments = json.loads(json.dumps(case["input"]), object_hook=with_numbers)
    found = json.loads(json.dumps(getattr(owner, {function!r})(*arguments)))
    return case["output"] in (found, [found])
"""
    return UnitTests([f"assert matches({json.dumps(case)!r})" for case in cases], setup, _LEETCODE_IMPORTS, [function])
