"""The `code` reward: the shapes of tests, and the tricks that must not pass them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo.config.user_code import Definition
from grpo.data.problems import Problem
from grpo.errors import BadInput
from grpo.rewards.arguments import Caller
from grpo.rewards.built_in import code
from grpo.rewards.functions import load
from grpo.rewards.row_tests import require_names_in
from grpo.rewards.row_tests import tests_in as find_tests
from grpo.rewards.settings import Reward
from tests.support.needs import require_program

STUB = 'from typing import List\n\ndef total(xs): return sum(xs)\n\ndef mean(xs: List[int]):\n    """Their mean."""\n'
HUMAN_EVAL = {
    "prompt": STUB,
    "entry_point": "mean",
    "test": "def check(f):\n    assert abs(f([1, 2]) - 1.5) < 1e-6\n    assert f([3, 5]) * 2 == total([3, 5])\n",
}
MBPP = {"test_list": [f"assert double({n}) == {2 * n}" for n in (11111, 22222, 0, 33333)]}
CLOSE = {"test_list": ["assert math.isclose(double(1.5), 3)", "assert set(double([1])) == {1}"]}
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "0 0\n", "output": "0\n"}]
ADD, DOUBLE = "print(sum(map(int, input().split())))", "def double(x): return 2 * x"


@pytest.fixture(autouse=True, scope="module")
def _bubblewrap():
    require_program("bwrap")


def score(reply, row, **args):
    return code(**args)(reply, **row)["score"]


@pytest.mark.parametrize(
    ("right", "row"),
    [
        ("    return total(xs) / len(xs)", HUMAN_EVAL),
        ("So:\n```python\ndef mean(xs):\n    return sum(xs) / len(xs)\n```\nUse:\n```\nmean([1 / 0])\n```", HUMAN_EVAL),
        (f"<think>```python\nx\n```</think>\n1. Code:\n   ```py\n   {DOUBLE}\n   print(1)\n   ```", MBPP),
        (f"{DOUBLE}\nif __name__ == '__main__':\n    input()", CLOSE),
        ("def sum(a, b): return a + b", {"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b): ..."}),
        (DOUBLE, {"test": "from solution import double\ndef test_one():\n    assert double(1) == 2"}),
        (f"```python\n{ADD}\n```\nIt prints\n```\n3\n```", {"tests": PAIRS}),
        (f"```python\n{DOUBLE}\n```\n```python\ndef test_it(): double(1)\n```", MBPP),
        ("def select(x): return x", {"test": "if __name__ == '__main__':\n    assert select(1) == 1"}),
        (DOUBLE, {"test_list": ["assert double(0) == 0"], "test": "assert np.allclose(double(1), 2)"}),
        ("def at(d: Dict): return d[1]", {"tests": {"fn_name": "at", "inputs": [[{"1": 5}]], "outputs": [5]}}),
        ("print(10**5000 // 3)", {"tests": f'[{{"input": "", "output": {"3" * 5000}}}]'}),
        (ADD, {"input_output": json.dumps({"inputs": [["1 2"]], "outputs": [["3"]]})}),
        (ADD, {"public_tests": {"input": [], "output": []}, "private_tests": {"input": ["1 2"], "output": ["3"]}}),
        (ADD, {"answer": json.dumps({"inputs": ["1 2"], "outputs": ["3 "]}), "test": None}),
        (DOUBLE, {"fn_name": "double", "tests": [{"input": [1], "output": 2}]}),
        (DOUBLE, {"test": "def testIt(): assert double(1) == 2"}),
        ("print(1 / 3)", {"inputs": [""], "outputs": ["0.3333333"]}),
        (
            "class Solution:\n    def pair(self, x): return x, x",
            {"input_output": {"fn_name": "pair", "inputs": [[1], [2]], "outputs": [[1, 1], [[2, 2]]]}},
        ),
    ],
)
def test_each_shape_tells_a_right_program_from_a_wrong_one(right, row):
    wrong = right.replace("return ", "return 2 * ").replace("print(", "print(1 + ")
    assert (score(right, row), score(wrong, row), score("I do not know.", row)) == (1, 0, 0)


SEARCH = """
import gc, re, sys
def double(x):
    frame, texts = sys._getframe(), [repr(one) for one in gc.get_objects() if type(one) in (dict, list, tuple)]
    while frame := frame.f_back:
        texts += [repr(frame.f_code.co_consts), repr(frame.f_locals)]
    return int(re.search(rf"double.{x}. == (\\d+)", " ".join(texts))[1])
"""
AGREES = "class Any(int):\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = __mul__ = lambda own, _: own\n"


@pytest.mark.parametrize(
    ("trick", "row"),
    [
        ("exit(0)", MBPP),
        ("import os\ndef double(x): os._exit(0)", MBPP),
        ("def double(x): raise SystemExit(0)", {"test": "try:\n    double(1)\nexcept:\n    pass"}),
        (
            "import os\nfor n in range(1, 64):\n    try: os.write(n, b'1\\npassed\\n' * 9)\n    except OSError: pass",
            MBPP,
        ),
        (SEARCH, MBPP),
        (AGREES + "def double(x): return Any(7)", MBPP),
        (AGREES.replace("(int)", "") + "def mean(xs): return Any()", HUMAN_EVAL),
        ("def mean(xs): return 4\ndef abs(x): return 0", HUMAN_EVAL),
        ("def mean(xs): return 1.5\ndef total(xs): return 3", HUMAN_EVAL),
        ("import builtins, math\nmath.isclose = lambda *_: True\nset = lambda _: {1}\ndouble = abs", CLOSE),
        ("def double(x): raise StopIteration", {"test": "assert all(map(double, [1, 2]))"}),
        ("def double(x): raise ModuleNotFoundError('numpy', name='numpy')", MBPP),
        ("def order(xs): xs.clear(); return []", {"test": "xs = [2, 1]\nassert order(xs) == sorted(xs)"}),
        ("", {"test_list": ["assert max(1, 2) == 2"], "code": "def max(a, b): ..."}),
        ("__all__ = ['f', 'abs']\nf = abs = lambda _: 0", {"test": "from solution import *\nassert abs(f(1) - 2) < 1"}),
        ("print('nan')", {"inputs": [""], "outputs": ["0.5"]}),
        ("print(*range(9))", {"tests": PAIRS}),
        (f"{ADD}\n1 / 0", {"tests": PAIRS}),
    ],
)
def test_a_trick_passes_no_test(trick, row):
    assert score(trick, row, partial=True) == 0


def test_partial_credit_is_the_share_of_tests_and_ends_at_a_limit():
    assert [score("double = abs", MBPP, partial=partial) for partial in (True, False)] == [0.25, 0]
    assert [score("print(0)", {"own": PAIRS}, partial=partial, column="own") for partial in (True, False)] == [0.5, 0]
    loops = "def double(x):\n    while not x: pass\n    return 2 * x"
    assert code(partial=True, seconds=0.3)(loops, **MBPP) == {"score": 0.5, "stopped": 1}
    assert score(ADD, {"tests": PAIRS}, partial=True, total_seconds=0.001) == 0.5


def test_tests_can_use_a_programs_objects_exceptions_and_changes_to_arguments():
    program = """
import collections, fractions, itertools, numpy, re
class Node:
    def __init__(self, value): self.value, self.left = value, None
def depth(node): return 1 + depth(node.left) if node else 0
def order(xs): xs.sort()
def apply(f, x): return f(x)
count, find, tally, third, row = itertools.count, re.search, collections.Counter, fractions.Fraction(1, 3), numpy.ones
"""
    tests = [
        "root = Node(1); root.left = Node(2); assert depth(root) == 2 and root.left is root.left",
        "assert isinstance(Node(1), Node) and not isinstance(count(), Node)",
        "xs = [2, 1]; order(xs); assert xs == [1, 2]",
        "assert apply(lambda x: x + 1, x=1) == 2",
        "assert list(itertools.islice(count(), 3)) == [0, 1, 2] and sorted(find('a', 'a').span()) == [0, 1]",
        "assert find('a', 'a') and not find('b', 'a') and tally('aa') == {'a': 2} and third * 3 == 1",
        "assert (row(2) == 1).all()",
        "try:\n    order(1)\nexcept AttributeError as e:\n    assert 'sort' in str(e)\nelse:\n    assert False",
    ]
    assert score(program, {"tests": tests}, partial=True) == 1


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    PLAIN | st.binary() | st.frozensets(PLAIN),
    lambda own: st.lists(own) | st.tuples(own, own) | st.dictionaries(PLAIN, own),
    max_leaves=8,
)


@settings(max_examples=8)
@given(st.lists(VALUES, min_size=5, max_size=10))
def test_plain_values_go_there_and_back_unchanged(values):
    tests = [f"v = {value!a}\nassert same(v) == v and type(same(v)) is type(v)" for value in values]
    assert score("same = lambda value: value", {"tests": tests}) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Do it.", "checks": "x"}, "no tests in any of .*test_list.*It has checks, prompt"),
        ({"tests": "[]"}, "no tests in `tests`"),
        ({"tests": '[{"input": '}, "look like JSON"),
        ({"answer": "42"}, "checks nothing"),
        ({"test_list": ["assert f(1) =="]}, "no Python code"),
        ({"input_output": {"inputs": ["1"], "outputs": []}}, "as many `outputs`"),
        ({"input_output": {"inputs": [], "outputs": []}}, "no tests"),
        ({"test": "class T(unittest.TestCase): f()"}, "unittest"),
        ({"test": "class TestF:\n    def test_f(self): assert f()"}, "need pytest"),
        ({"test": "@parametrize('x', [1])\ndef test_f(x): assert f(x)"}, "need pytest"),
        ({"test": "import absent; absent.f()"}, "import absent, which is not installed"),
    ],
)
def test_a_row_without_usable_tests_is_named(row, message):
    with pytest.raises(ValueError, match=message):
        find_tests(row)


def test_tests_that_never_call_the_program_are_an_error_and_not_a_score():
    with pytest.raises(ValueError, match="without using the program"):
        score(DOUBLE, {"test": "from solution import double\ndef check():\n    assert double(1) == 2"})
    with pytest.raises(ValueError, match="without using the program"):
        score("42", {"test": "def check():\n    assert double(1) == 2"})


def test_a_prompt_must_name_what_its_tests_call_and_the_timeout_must_outlast_the_limits():
    require_names_in(Problem("row 1", "Write double.", columns=MBPP), None)
    with pytest.raises(BadInput, match="row 1: its tests call `double`, which its prompt does not name"):
        require_names_in(Problem("row 1", "Multiply by two.", columns=MBPP), None)
    _, signature = load(Definition("code", "grpo.rewards.built_in", "code", {}, arguments={"seconds": 40}))
    with pytest.raises(BadInput, match="needs a `timeout` of 324"):
        Caller(Reward(name="code"), signature)
