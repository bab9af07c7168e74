"""Finds the user's own modules that a reward, a tool or an environment imports, without running any of them."""

import ast
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from grpo.errors import BadInput

MOST_MODULES = 5000
_OUR_PACKAGES = tuple(
    Path(__file__).parents[2] / name for name in ("grpoflow", "flows", "tasks", "gpu", "checkpoints", "grpo")
)
# Not the user's own, even when they are installed from a checkout.
_LIBRARIES = ("torch", "transformers", "peft", "vllm", "megatron", "ray", "prefect")
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


def own_code(files: Sequence[Path], folders: Sequence[str]) -> dict[str, bytes]:
    """By path: the files, and all that they import, also in functions. Installed packages are left out."""
    roots = [*folders, *(entry for entry in sys.path if entry.startswith("/") and _is_own(Path(entry)))]
    found, waiting = dict[str, bytes](), list(files)
    while waiting:
        if str(file := waiting.pop()) not in found and _is_own(file):
            found[str(file)] = file.read_bytes()
            waiting += _imported_by(file, found[str(file)], roots)
        if len(found) > MOST_MODULES:
            raise BadInput(f"{files[-1]} imports over {MOST_MODULES:,} modules of your own. Install them as a package.")
    return found


def files_of(module: str, roots: Sequence[str]) -> Iterator[Path]:
    """Those that importing it runs: its packages' `__init__.py`, and then its own."""
    for name in module.split("."):
        candidates = (file for root in roots for file in (Path(root, name, "__init__.py"), Path(root, f"{name}.py")))
        if file := next(filter(os.path.isfile, candidates), None):
            yield file
            roots = [str(file.parent)] * (file.name == "__init__.py")
        else:  # A package needs no `__init__.py`.
            roots = [str(Path(root, name)) for root in roots]


class ImportsAsRead:
    """A finder for `sys.meta_path`. A process that starts later still runs the code that the run was opened with."""

    def __init__(self) -> None:
        self.code: dict[str, bytes] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in sys.stdlib_module_names or not self.code:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin not in self.code:
            return None
        spec.loader = _Loader(name, spec.origin, self.code[spec.origin])
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, code: bytes) -> None:
        super().__init__(name, path)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._code, self.path, "exec", dont_inherit=True)


def _imported_by(file: Path, code: bytes, roots: list[str]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError):  # The process that imports it says so.
        return
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    if b"sys.path" in code:  # Where it leads is only known at run time. These are the usual places.
        homes = [*file.parents[:3], *map(Path, roots[:1])]
        places = (os.path.normpath(home / text) for home in homes for text in ("", *texts) if "\0" not in text)
        roots += [place for place in dict.fromkeys(places) if place not in roots and os.path.isdir(place)]  # noqa: PTH112
    modules = [text for text in texts if all(map(str.isidentifier, text.split(".")))] * (b"import_module" in code)
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
            if not node.level:
                modules += names
            elif node.level <= len(file.parents):
                yield from (own for name in names for own in files_of(name, [str(file.parents[node.level - 1])]))
    for module in modules:
        if (top := module.partition(".")[0]) not in sys.stdlib_module_names and top not in _LIBRARIES:
            yield from files_of(module, [*roots, *installed_in(top)])


def installed_in(package: str) -> list[str]:
    """The folder that holds it. `pip install -e` need not put that on the path."""
    with suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(package)) and spec.has_location and spec.origin:
            return [str(Path(spec.origin).parents[bool(spec.submodule_search_locations)])]
    return []


def _is_own(path: Path) -> bool:
    is_installed = any(part.endswith("-packages") for part in path.parts)
    return not (is_installed or any(map(path.is_relative_to, (_STANDARD_LIBRARY, *_OUR_PACKAGES))))
