"""Runs source code as Python runs a file."""

import sys
from types import ModuleType

FILE = "program.py"


def new_module(name: str, source: str) -> ModuleType:
    if "random" in source:  # So that a run repeats.
        import random

        random.seed(0)
    sys.modules[name] = ModuleType(name)
    return sys.modules[name]


def run_script(source: str, *, echoes: bool) -> None:
    sys.argv, names = [FILE], vars(new_module("__main__", source))
    try:
        if not echoes:
            exec(compile(source, FILE, "exec"), names)
            return
        import ast

        tree = ast.parse(source, FILE)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, FILE, "exec"), names)
        exec(compile(ast.Interactive(last), FILE, "single"), names)
    except Exception as error:
        import traceback

        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE]
        print(*traceback.format_list(own), *traceback.format_exception_only(error), sep="", end="", file=sys.stderr)
        sys.exit(1)
