"""The user's rewards, tools and environment. Read once a run, so that all processes run what the journal names."""

import functools
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import tempfile
import traceback
import types
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from grpo.config.redaction import resolved, scrubbed
from grpo.config.user_imports import ImportsAsRead, files_of, installed_in, own_code
from grpo.errors import BadInput, SandboxUnavailable, suggestion

_IMPORTS = ImportsAsRead()
_LOADED: list["Definition"] = []


@dataclass(frozen=True)
class Definition:
    label: str
    place: str
    """A file's path, or a module's name."""
    function: str
    args: dict[str, Any]
    """As in the recipe, where they may name environment variables."""
    code: bytes | None = None
    folder: str | None = None
    """Where the modules that it imports may lie."""
    copy_of_folder: str | None = None
    """The same on shared storage, for a node that cannot see that one."""
    imports: dict[str, bytes] = field(default_factory=dict)
    """The user's own modules that it imports, by their paths."""
    arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    """`args` with the values that those variables have in the flow's process."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """All of the run's, as the code can also find them in its environment."""
    keys: tuple[str, ...] = field(default=(), repr=False)
    """Those of them that are surely secret."""

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides its results, wherever its files lie."""
        imported = sorted((Path(path).name, code) for path, code in self.imports.items())
        return (self.function, self.args, self.code, *imported)


@dataclass(frozen=True)
class CodeReader:
    workdir: Path
    python_path: tuple[str, ...] = ()
    """The workers' own, from `cluster.env`."""
    secrets: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()

    def read(self, kind: str, label: str, name: str, args: dict[str, Any]) -> Definition | None:
        """None unless `name` has the form `file.py:function` or `package.module:function`."""
        place, _, function = name.rpartition(":")
        if place.endswith(".py"):
            file: Path | None = Path(place)
            folder, files = Path(place).parent, [Path(place)]
        elif re.fullmatch(r"\w+(\.\w+)*", place) and function:
            folder, file = self.workdir, _module_file(place, self.workdir)
            files = [*files_of(place, [str(folder), *self.python_path, *installed_in(place.partition(".")[0])])]
        else:
            return None
        try:
            code = file.read_bytes() if file else None
            imports = own_code(files, [str(folder), *self.python_path])
        except OSError as error:
            raise BadInput(f"The {kind} file {error.filename} cannot be read: {error.strerror}.") from None
        imports.pop(str(file), None)
        return Definition(
            label, place, function, args, code, str(folder), None, imports, resolved(args), self.secrets, self.keys
        )


def without_secrets(text: str) -> str:
    """For what the code that this process has loaded raises."""
    return scrubbed(text, _LOADED[0].secrets if _LOADED else ())


def without_keys(text: str) -> str:
    """For what the model reads, where hiding an ordinary argument would change the task."""
    return scrubbed(text, _LOADED[0].keys if _LOADED else ())


@contextmanager
def ending_forks() -> Iterator[None]:
    """Around a call of the user's code. A child that it has forked ends here, as it would at the end of a script."""
    own, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code or 0 if isinstance(code, int | None) else 1
        if os.getpid() != own and not isinstance(error, SystemExit):
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != own:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)


def digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def find(definition: Definition, is_usable: Callable[[object], bool] = callable) -> Callable[..., Any]:
    place = definition.place
    _LOADED[:] = [definition]
    _IMPORTS.code |= definition.imports
    if definition.imports and _IMPORTS not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTS)
    try:
        is_visible = definition.folder and Path(definition.folder).is_dir()
        _make_importable(definition.folder if is_visible else definition.copy_of_folder)
        with ending_forks():
            module = _run_file(place, definition.code) if place.endswith(".py") else importlib.import_module(place)
        function = getattr(module, definition.function, None)
    except SandboxUnavailable:
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == place]
        where = f", line {lines[-1]}" if lines else ""
        raise BadInput(without_secrets(f"{place}{where} cannot be imported: {type(error).__name__}: {error}")) from None
    if function is None or not is_usable(function):
        raise BadInput(
            f"{place} has no function `{definition.function}`.{suggestion(definition.function, dir(module))}"
        )
    found: Callable[..., Any] = function
    return found


@functools.cache
def _run_file(file: str, code: bytes) -> types.ModuleType:
    """Imports the code as it was read, from a nameless archive. `multiprocessing` passes that on to its children."""
    name = f"user_code_{digest((Path(file).name, code))}"  # Its own name may well be `math` or `tasks`.
    with tempfile.TemporaryFile() as nameless:
        descriptor = os.dup(nameless.fileno())
    with zipfile.ZipFile(path := f"/proc/{os.getpid()}/fd/{descriptor}", "w") as archive:
        archive.writestr(f"{name}.py", f"__file__ = {file!r}\nexec(compile({code!r}, __file__, 'exec'))")
    sys.path.append(path)
    sys.modules.pop(name, None)
    return importlib.import_module(name)


def hide_main_module() -> None:
    """Or `multiprocessing` would import it in each child, where the user's own `gpu/` or `grpo.py` comes first."""
    main = sys.modules["__main__"]
    main.__spec__ = None
    del main.__file__


def _make_importable(folder: str | None) -> None:
    """After the standard library, and before installed packages such as our own `tasks`."""
    if folder and folder not in sys.path:
        installed = (at for at, path in enumerate(sys.path) if path.endswith("-packages"))
        sys.path.insert(next(installed, len(sys.path)), folder)


def _module_file(module: str, workdir: Path) -> Path | None:
    """Found without importing anything. The process that cannot import the module says so."""
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [str(workdir)])
    if spec is None or spec.origin is None:  # A plain folder of that name gives way to an installed package.
        spec = importlib.util.find_spec(top) or spec
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None
