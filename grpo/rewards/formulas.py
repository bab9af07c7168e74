"""Compares two LaTeX formulas, with work that is bounded by their size.

math-verify parses them. Its comparison simplifies and solves, which can take any length of time, and it rounds small
numbers to zero. So formulas are first compared by their values, and it gets only what is small enough to finish.
"""

import functools
import logging
import math
import re
from dataclasses import replace
from typing import Any

LONGEST_FORMULA, DEEPEST_NESTING = 400, 8
_MOST_DIGITS = 30_000
_MOST_DIGITS_TO_SOLVE = 12
_TRIED_POINTS, _PRECISION = 3, 40

# math-verify warns that its timeouts are off. That is intended: the size limits here bound the work.
for _module in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_module).setLevel(logging.ERROR)


class TooLarge(Exception):
    """Comparing the answer could take any length of time."""


def are_equal(given: str, expected: str) -> bool:
    """Raises `TooLarge`."""
    import sympy
    from math_verify import verify

    ours, theirs = _parsed(given), _parsed(expected)
    if ours is None or theirs is None:
        return False
    sides = _sides(ours, theirs)
    if all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in sides) and "%" not in given + expected:
        if any(side.free_symbols for side in sides):
            return _agree(*sides, tolerance=1e-12)
        if not _agree(*sides, tolerance=1e-4):  # Closer ones may still differ, or be a rounded decimal.
            return False
    elif all(isinstance(side, sympy.Eq) for side in sides):
        return _is_a_multiple(*(side.lhs - side.rhs for side in sides))
    elif any(isinstance(side, sympy.Eq) for side in sides) and any(isinstance(side, sympy.Expr) for side in sides):
        return False  # math-verify would take `x + y = 2` for 2.
    elif any(map(_is_hard_to_solve, (ours, theirs))):
        raise TooLarge
    return bool(verify([theirs], [ours], timeout_seconds=None))


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> Any:
    from math_verify import LatexExtractionConfig, parse

    def written_out(found: re.Match[str]) -> str:  # In 1e-5, math-verify would see Euler's number.
        return rf"{found[1]} \times 10^{{{int(found[2])}}}"

    _require_parsable(text)
    formula = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?!\w)", written_out, text)
    formula = re.sub(r"\u221a(\d+)", r"\\sqrt{\1}", re.sub(r"(?<!\\)\$", "", formula)).replace("\n", " ")
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": None}
    # It would take the last letter of `2t` for a unit.
    config = LatexExtractionConfig(
        normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
    )
    for found in parse(f"$\\boxed{{{formula}}}$", [config], **options):
        _digits(found)
        return found
    return None


def _require_parsable(text: str) -> None:
    if len(text) > LONGEST_FORMULA:
        raise TooLarge
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth += 1 if bracket in "[({" else -1
        deepest = max(deepest, depth)
    braces = re.sub(r"\\[{}]", "", text)
    is_unbalanced = braces.count("{") != braces.count("}")
    # The parser works some functions out as it reads them.
    is_eager = re.search(
        r"\\(?:i?int|sum|prod|lim|det|Gamma|gamma ?\(|gcd|lcm|operatorname\{(?:lcm|gcd))(?![a-z])", text
    )
    is_large_binomial = re.search(r"binom|choose", text) and re.search(r"\d{6}|[!^]", text)
    # Bars and towers of powers nest without brackets.
    deepest = max(deepest, text.count("|"), *(tower.count("^") for tower in re.findall(r"(?:\^\s*\w+\s*)+", text)))
    if deepest > DEEPEST_NESTING or is_unbalanced or is_eager or is_large_binomial:
        raise TooLarge


def _digits(tree: Any) -> float:
    """A bound on the digits of its exact value, where a symbol counts as 3. Raises `TooLarge`."""
    import sympy

    parts = [*map(_digits, tree if getattr(tree, "is_Matrix", False) else tree.args)]
    if isinstance(tree, sympy.Rational):
        digits = math.log10(max(abs(tree.p), tree.q))
    elif isinstance(tree, sympy.Float):
        digits = abs(float(sympy.log(abs(tree), 10))) if tree else 0.0
    elif isinstance(tree, sympy.Pow | sympy.exp):
        digits = max(0.3, *parts[:-1], 0.5 * isinstance(tree, sympy.exp)) * 10 ** min(parts[-1], 9)
    elif isinstance(tree, sympy.factorial | sympy.gamma | sympy.binomial):
        digits = parts[0] * 10 ** min(parts[0], 9)
    elif isinstance(tree, sympy.Mul):
        digits = sum(parts)
    else:
        digits = max(parts) + math.log10(len(parts)) if parts else 0.5
    if digits > _MOST_DIGITS:
        raise TooLarge
    return digits


def _sides(ours: Any, theirs: Any) -> list[Any]:
    """Beside a plain value, `x = 2` stands for 2."""
    import sympy

    equations = [isinstance(side, sympy.Eq) for side in (ours, theirs)]
    if all(equations):
        return [ours.rhs, theirs.rhs] if ours.lhs == theirs.lhs else [ours, theirs]
    return [side.rhs if isinstance(side, sympy.Eq) and not _is_relation(side) else side for side in (ours, theirs)]


def _is_relation(equation: Any) -> bool:
    """Such as `x + y = 2`, as opposed to `f(x) = 2` and `1 + 1 = 2`."""
    return bool(equation.lhs.free_symbols) and (equation.lhs.is_Add or equation.lhs.is_Mul)


def _values(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """Evaluates both formulas at a few fixed points. Symbols are case-insensitive, as in math-verify."""
    import sympy
    from sympy.core.function import AppliedUndef

    unknowns = {part for tree in (first, second) for part in tree.atoms(sympy.Symbol, AppliedUndef)}
    names = sorted({str(part).lower() for part in unknowns})
    pairs = []
    for point in range(_TRIED_POINTS if unknowns else 1):
        # Spread by the golden ratio, and of both signs at the last point, so that |x| is not x.
        spread = {name: (0.4 + (1 + at + 7 * point) * 0.6180339887 % 1 * 2) for at, name in enumerate(names)}
        sign = -1 if point == _TRIED_POINTS - 1 and any(map(_drops_a_sign, (first, second))) else 1
        sign *= 10**6 if point == 1 and any(tree.has(sympy.Max, sympy.Min) for tree in (first, second)) else 1
        values = {part: sympy.Float(sign * spread[str(part).lower()], _PRECISION) for part in unknowns}
        pairs.append((first.xreplace(values).evalf(_PRECISION), second.xreplace(values).evalf(_PRECISION)))
    return pairs


def _drops_a_sign(tree: Any) -> bool:
    """Whether the formula discards a sign, as |x| and the root of a square do."""
    import sympy

    roots = (power.base for power in tree.atoms(sympy.Pow) if not power.exp.is_integer)
    return bool(tree.has(sympy.Abs)) or any(base.is_Pow and base.exp.is_even for base in roots)


def _agree(first: Any, second: Any, *, tolerance: float) -> bool:
    try:
        return all(a == b or abs(a - b) <= tolerance * abs(b) + 1e-100 for a, b in _values(first, second))
    except (TypeError, ValueError, ArithmeticError):  # One has no value there.
        return False


def _is_a_multiple(first: Any, second: Any) -> bool:
    try:
        ratios = [(a / b).evalf() for a, b in _values(first, second)]
        return len(ratios) > 1 and all(abs(ratio - ratios[0]) < 1e-12 * abs(ratios[0]) for ratio in ratios)
    except (TypeError, ValueError, ArithmeticError):
        return False


def _is_hard_to_solve(tree: Any) -> bool:
    """For what math-verify compares by itself: lists, sets, matrices and inequalities."""
    import sympy

    powers = [power for power in tree.atoms(sympy.Pow) if power.base.is_Add and power.free_symbols]
    relations = tree.atoms(sympy.core.relational.Relational)
    periodic = sympy.functions.elementary.trigonometric.TrigonometricFunction
    return any(_digits(power) > _MOST_DIGITS_TO_SOLVE for power in powers) or any(
        _digits(relation) > _MOST_DIGITS_TO_SOLVE or any(part.free_symbols for part in relation.atoms(periodic))
        for relation in relations
    )
