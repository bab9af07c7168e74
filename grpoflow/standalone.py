"""Writes a function from a script or a notebook as a module by itself, with all that it uses.

A pickle would be shorter. But source can be read, says whether the function has changed, and loads in a later Python.
"""

import ast
import builtins
import enum
import functools
import inspect
import linecache
import pickle
import re
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from grpoflow.errors import BadInput
from grpoflow.rewards import recipe_entry

MOST_CHARACTERS = 16_000_000
_REMEDY = "Define it in a file of its own, and import it from there."


def is_importable(thing: object) -> bool:
    module = sys.modules.get(getattr(thing, "__module__", None) or "__main__")
    is_main = module is sys.modules["__main__"]
    return not is_main and getattr(module, getattr(thing, "__name__", ""), None) is thing


def is_installed(module: ModuleType) -> bool:
    top, file = module.__name__.partition(".")[0], getattr(module, "__file__", None) or ""
    return not file or top in (*sys.stdlib_module_names, "grpoflow") or "-packages/" in file


def standalone_source(function: Callable[..., Any]) -> tuple[str, str]:
    """The function's name in the module, and the module's source."""
    named = function.func if isinstance(function, functools.partial) else function
    name = re.sub(r"^<lambda>$", "reward", getattr(named, "__name__", "reward"))
    module = _Module()
    try:
        module.bind(name, function)
    except RecursionError:
        raise BadInput(f"`{name}` holds data that refers to itself, or is nested too deeply. {_REMEDY}") from None
    folders = [f"import sys\nsys.path.insert(0, {folder!r})" for folder in sorted(module.folders)]
    source = "\n\n".join([*folders, *module.statements]) + "\n"
    if len(source) > MOST_CHARACTERS:
        raise BadInput(f"`{name}` uses over {MOST_CHARACTERS:,} characters of data. Have it read that from a file.")
    return name, source


class _Module:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self.folders: set[str] = set()
        """Those of the user's own modules that it imports."""
        self._bound: dict[str, object] = {}

    def bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise BadInput(f"The name `{name}` stands for two things in a function that is given. {_REMEDY}")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            self._import(value, f"import {value.__name__}" + f" as {name}" * (name != value.__name__))
        elif _is_defined_here(value):
            self._define(name, value)
        else:
            self.statements.append(f"{name} = {self._expression(value, name)}")

    def _import(self, module: ModuleType, statement: str) -> None:
        if not is_installed(module):
            file = Path(module.__file__ or "").resolve()
            self.folders.add(str(file.parents[module.__name__.count(".") + (file.name == "__init__.py")]))
        if statement not in self.statements:
            self.statements.append(statement)

    def _define(self, name: str, value: Any) -> None:
        node, function = _definition(value)
        bases = {base.__name__: base for base in getattr(value, "__bases__", ()) if _is_defined_here(base)}
        namespace = function.__globals__ | bases | _closure(value)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            # They were worked out when it was defined, from names that may since have changed or gone.
            defaults = function.__defaults__ or (), function.__kwdefaults__ or {}
            node.args.defaults = [self._parsed(default, name) for default in defaults[0]]
            keywords = (argument.arg for argument in node.args.kwonlyargs)
            node.args.kw_defaults = [self._parsed(defaults[1][k], k) if k in defaults[1] else None for k in keywords]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            _match_decorators(node, value, function)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            # Those with names that exist only for a type checker could not be worked out.
            for holder in (argument for argument in ast.walk(node.args) if isinstance(argument, ast.arg)):
                holder.annotation = holder.annotation if _is_known(holder.annotation, namespace) else None
            node.returns = node.returns if _is_known(node.returns, namespace) else None
        source, own_name = ast.unparse(node), getattr(node, "name", name)
        try:
            names = set(_free_names(symtable.symtable(source, name, "exec")))
        except SyntaxError as error:  # With `nonlocal`.
            raise BadInput(f"`{name}` cannot stand alone: {error.msg}. {_REMEDY}") from None
        for used in sorted(names - {own_name}):
            if used in namespace and not used.startswith("__"):
                self.bind(used, namespace[used])
                self._import_submodules(used, namespace[used], source)
        self.statements.append(f"{name} = {source}" if isinstance(node, ast.Lambda) else source)
        if own_name != name:
            self.statements.append(f"{name} = {own_name}")
        for key, held in _attributes(value).items():
            self.statements.append(f"{name}.{key} = {self._expression(held, name)}")

    def _import_submodules(self, name: str, value: object, source: str) -> None:
        """After `import a.b`, the name is `a`, and importing that alone would leave `a.b` out."""
        for found in re.finditer(rf"\b{name}((?:\.\w+)+)", source) if isinstance(value, ModuleType) else ():
            parts = (value.__name__ + found[1]).split(".")  # type: ignore[attr-defined]
            for dotted in (".".join(parts[:length]) for length in range(2, len(parts) + 1)):
                if dotted in sys.modules:
                    self._import(sys.modules[dotted], f"__import__({dotted!r})")

    def _parsed(self, value: object, name: str) -> ast.expr:
        return ast.parse(self._expression(value, name), mode="eval").body

    def _expression(self, value: Any, name: str) -> str:
        """The same value gives the same text in every process, as the run's fingerprint is taken from it."""
        within = functools.partial(self._expression, name=name)
        if type(value) in (type(None), bool, int, str, bytes):
            return repr(value)
        if type(value) is float:
            return repr(value) if value - value == 0 else f"float('{value}')"
        if type(value) is dict:
            return "{" + ", ".join(f"{within(key)}: {within(item)}" for key, item in value.items()) + "}"
        if type(value) in (list, tuple, set, frozenset):
            items = sorted(map(within, value)) if isinstance(value, set | frozenset) else map(within, value)
            listed = f"[{', '.join(items)}]"
            return listed if type(value) is list else f"{type(value).__name__}({listed})"
        if isinstance(value, re.Pattern):
            return f"__import__('re').compile({value.pattern!r}, {value.flags})"
        if isinstance(value, functools.partial):
            arguments = f"{within(value.func)}, *{within(value.args)}, **{within(value.keywords)}"
            return f"__import__('functools').partial({arguments})"
        if built_in := recipe_entry(value):
            made = f"(**{within(built_in['args'])})" if "args" in built_in else ""
            return f"__import__('grpoflow').rewards.{built_in['name']}{made}"
        if is_importable(value):
            self._import(
                sys.modules[value.__module__],
                f"from {value.__module__} import {value.__name__} as _{name}_{value.__name__}",
            )
            return f"_{name}_{value.__name__}"
        if _is_defined_here(value):
            alias = next((known for known, bound in self._bound.items() if bound is value), f"_used_{len(self._bound)}")
            self.bind(alias, value)
            return alias
        if _is_plain_instance(value):
            new = f"object.__new__({within(type(value))})"
            return f"(lambda new, state: vars(new).update(state) or new)({new}, {within(vars(value))})"
        with suppress(Exception):  # Pickling may raise anything.
            if b"__main__" not in (pickled := pickle.dumps(value)):
                return f"__import__('pickle').loads({pickled!r})"
        raise BadInput(f"`{name}` holds a {type(value).__name__}, which cannot be handed to another process. {_REMEDY}")


def _is_defined_here(value: object) -> bool:
    is_code = inspect.isclass(value) or (callable(value) and isinstance(inspect.unwrap(value), FunctionType))
    return is_code and not is_importable(value) and not recipe_entry(value)


def _is_plain_instance(value: object) -> bool:
    """Of a class from the script, with all its state in its `__dict__`."""
    own = type(value).__mro__[:-1]
    is_plain = hasattr(value, "__dict__") and not any("__slots__" in vars(kind) for kind in own)
    return is_plain and all(_is_defined_here(kind) and _functions_of(kind) for kind in own)


def _match_decorators(
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, value: Any, bare: FunctionType
) -> None:
    """Leaves the definition with exactly the wrappers that `value` has around the `bare` function."""
    decorators, layers, layer = getattr(node, "decorator_list", []), 0, value
    while layer is not bare:
        layers, layer = layers + 1, layer.__wrapped__
    if not layers:
        decorators.clear()
    elif layers != len(decorators) or bare.__globals__.get(bare.__name__) is bare:
        raise BadInput(f"`{bare.__name__}` was wrapped after its definition. Call it from a plain function instead.")


def _attributes(value: Any) -> dict[str, Any]:
    """The data that is set on a function or a class, which may have happened after its definition."""
    if inspect.isclass(value):
        own = {key: held for key, held in vars(value).items() if not hasattr(held, "__get__") and not callable(held)}
    else:
        own = vars(value) if inspect.unwrap(value) is value else {}
    is_enum = isinstance(value, enum.EnumType)
    return {key: held for key, held in own.items() if not (is_enum or key.startswith(("__", "_abc_")))}


def _functions_of(value: Any) -> list[FunctionType]:
    """The function itself, or the methods of a class that are in its source."""
    members = vars(value).values() if inspect.isclass(value) else [value]
    unwrapped = (inspect.unwrap(member) for member in members if callable(member) or isinstance(member, classmethod))
    return [one for one in unwrapped if isinstance(one, FunctionType) and _lines(one)]


def _lines(function: FunctionType) -> list[str]:
    linecache.checkcache(function.__code__.co_filename)
    return linecache.getlines(function.__code__.co_filename, function.__globals__)


def _definition(value: Any) -> tuple[ast.AST, FunctionType]:
    """A class in a notebook is found through its methods, as only they know their cell."""
    for function in _functions_of(value):
        line = function.__code__.co_firstlineno
        found: list[ast.AST] = []
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse("".join(_lines(function)))):
                if inspect.isclass(value) and isinstance(node, ast.ClassDef):
                    found += [node] * (node.name == value.__name__ and node.lineno <= line <= (node.end_lineno or 0))
                elif not inspect.isclass(value) and _begins_at(node, line, function.__code__.co_name):
                    found.append(node)
        if len(found) == 1:
            return found[0], function
        if found:
            raise BadInput("Two lambdas on one line cannot be told apart. Give each a line of its own.")
    raise BadInput(f"The source of `{value.__name__}` cannot be found. {_REMEDY}")


def _begins_at(node: ast.AST, line: int, name: str) -> bool:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return node.name == name and min(part.lineno for part in (node, *node.decorator_list)) == line
    return isinstance(node, ast.Lambda) and name == "<lambda>" and node.lineno == line


def _closure(value: Any) -> dict[str, Any]:
    cells = (zip(one.__code__.co_freevars, one.__closure__ or (), strict=True) for one in _functions_of(value))
    return {name: cell.cell_contents for pairs in cells for name, cell in pairs}


def _is_known(annotation: ast.expr | None, namespace: dict[str, Any]) -> bool:
    names = (node.id for node in ast.walk(annotation or ast.Pass()) if isinstance(node, ast.Name))
    return all(name in namespace or hasattr(builtins, name) for name in names)


def _free_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _free_names(child)
