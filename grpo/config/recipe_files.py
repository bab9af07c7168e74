"""From a YAML file or built-in name, with `extends` and overrides, to a `Recipe`."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError

from grpo.config.recipe import Recipe
from grpo.config.recipe_messages import explain
from grpo.config.redaction import HIDDEN, names_a_variable, redacted, require_usable_references
from grpo.config.settings import Settings
from grpo.config.stored_recipe import at_its_place
from grpo.data.sources import HUB, is_hub_name
from grpo.errors import BadInput, some_of, suggestion

BUILT_IN = Path(__file__).parent / "recipes"
MAX_BYTES = 256_000
MAX_VALUES = 20_000
MAX_DEPTH = 20
MAX_EXTENDS = 20
ONLY_EVALUATING = "steps=0"

_SETS = ("data.train", "data.eval")
_PATH_KEYS = ("output", "branch_from", *_SETS, "publish.to")
# In an override these are taken as typed: `output=2026` names a folder.
_DATA_TEXTS = (
    "subset",
    "eval_subset",
    "train_split",
    "eval_split",
    "revision",
    "prompt_column",
    "answer_column",
    "completion_column",
)
_PROSE_KEYS = ("data.template", "data.system_prompt")
_MODEL_TEXTS = ("model.name", "model.base", "model.revision", "teacher.name", "teacher.revision")
_TEXT_KEYS = (*_PATH_KEYS, *_PROSE_KEYS, *_MODEL_TEXTS, *(f"data.{key}" for key in _DATA_TEXTS))
_TEXT_OF_A_SET = re.compile(
    r"data\.(train|eval)\.[\w-]+\.(source|subset|split|revision|template|(prompt|answer|completion)_column)"
)
_SECTIONS = {key for key, field in Recipe.model_fields.items() if isinstance(field.default, Settings)}
_NOT_A_PATH = ("hf://", "builtin:")
_MLFLOW_URI = "track.mlflow.uri"
_SQLITE_URI = re.compile(r"(?P<start>sqlite(\+\w+)?:///(file:)?)(?!:memory:|file:)(?P<path>[^?]+)(?P<options>\?.*)?")

Tree = dict[str, Any]


def built_in_recipes() -> list[str]:
    return sorted(file.stem for file in BUILT_IN.glob("*.yaml"))


def load_recipe(
    name: str, overrides: Sequence[str] = (), *, workdir: Path | None = None, output_suffix: str = ""
) -> Recipe:
    """Makes paths absolute. In a file they are relative to that file, and in an override to `workdir`."""
    workdir = workdir or Path.cwd()
    file = find_recipe(name, workdir)
    tree = _read(file, ())
    for override in overrides:
        tree = _merged(tree, _anchored(_parse_override(override), workdir))
    tree = {"output": str(workdir / "runs" / f"{file.stem}{'-eval' * (tree.get('steps') == 0)}{output_suffix}")} | tree
    require_usable_references(tree)
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        raise BadInput(f"{name}: {explain(error)}") from None


def as_override(key: str, value: Any) -> str:
    is_typed = _takes_text(key) and isinstance(value, str)
    return f"{key}={value if is_typed else json.dumps(value, ensure_ascii=False)}"


def redacted_override(override: str) -> str:
    key = override.partition("=")[0]
    try:
        tree = _parse_override(override)
    except BadInput:
        return f"{key}={HIDDEN}"
    if (shown := redacted(tree)) == tree:
        return override
    for part in key.split("."):
        shown = shown[part]
    return f"{key}={json.dumps(shown, default=str)}"


def dump_recipe(settings: Tree) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(settings, text)
    return text.getvalue()


def read_yaml(file: Path) -> Any:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise BadInput(f"{file} is over {MAX_BYTES // 1000} kB, which is too large for a recipe or a suite.")
        return _parse(file.read_bytes(), str(file))
    except OSError as error:
        raise BadInput(f"{file} cannot be read: {error.strerror}.") from None


def differences(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    """Old and new value by dotted key. A secret that has changed is no difference."""
    before, after = (dict(leaves(redacted(recipe.model_dump()))) for recipe in (old, new))
    # A stored recipe may hold a relative MLflow path whose base is unknown, so compare only the file names.
    stored, now = (mlflow_path(settings.get(_MLFLOW_URI, "")) for settings in (before, after))
    if stored and now and not stored.startswith("/") and Path(stored).name == Path(now).name:
        del before[_MLFLOW_URI], after[_MLFLOW_URI]
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def mlflow_path(uri: str) -> str | None:
    """The database file or the folder that a tracking URI names, if it is on this machine."""
    if database := _SQLITE_URI.fullmatch(uri):
        return database["path"]
    if uri.startswith("file:"):
        return unquote(re.sub(r"^file:(//(localhost(?=/))?)?", "", uri))
    return None if re.match(r"[\w+.-]+:", uri) or uri in ("", "databricks") else uri


def leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        elif isinstance(value, list) and f"{prefix}{key}" in _SETS:
            yield from leaves(
                {one["name"]: {k: v for k, v in one.items() if k != "name"} for one in value}, f"{prefix}{key}."
            )
        else:
            yield f"{prefix}{key}", value


def find_recipe(name: str, folder: Path) -> Path:
    file = Path(absolute(name, folder))
    if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return file
    if name in built_in_recipes():
        return BUILT_IN / f"{name}.yaml"
    raise BadInput(
        f"There is no recipe file {file}, and the built-in recipes are {', '.join(built_in_recipes())}."
        + suggestion(name, built_in_recipes())
    )


def _read(file: Path, children: tuple[Path, ...]) -> Tree:
    if file in children:
        raise BadInput(f"`extends` goes in a circle: {' -> '.join(map(str, (*children, file)))}")
    if len(children) > MAX_EXTENDS:
        raise BadInput(f"{children[0]}: `extends` goes more than {MAX_EXTENDS} recipes deep.")
    tree = read_yaml(file)
    if not isinstance(tree, dict):
        raise BadInput(f"{file} must hold settings such as `model:`, `data:` and `rewards:`.")
    parent = tree.pop("extends", None)
    # A section whose every line is commented out reads as null.
    tree = {key: value for key, value in tree.items() if value is not None or key not in _SECTIONS}
    tree = _anchored(at_its_place(tree, file), file.parent)
    if parent is None:
        return tree
    if not isinstance(parent, str):
        raise BadInput(f"{file}: `extends` takes one recipe file or built-in name.")
    return _merged(_read(find_recipe(parent, file.parent), (*children, file)), tree)


def _parse(text: bytes | str, origin: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        return _plain_copy(yaml.load(text), origin, iter(range(MAX_VALUES)), 0)
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        advice = " Within braces or brackets, put quotes around ${env:NAME}." * ("${env:" in repr(text))
        raise BadInput(f"{origin}{place} is not valid YAML: {cause}{'.' * bool(advice)}{advice}") from None


def _plain_copy(value: Any, origin: str, allowance: Iterator[int], depth: int) -> Any:
    """Unfolds YAML's aliases, a few lines of which can stand for billions of values."""
    if next(allowance, None) is None or depth > MAX_DEPTH:
        raise BadInput(f"{origin} has more than {MAX_VALUES:,} values, or nests deeper than {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        return {str(key): _plain_copy(item, origin, allowance, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain_copy(item, origin, allowance, depth + 1) for item in value]
    return value


def _takes_text(key: str) -> bool:
    return key in _TEXT_KEYS or bool(_TEXT_OF_A_SET.fullmatch(key))


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(rf"[\w-]+(\.[\w-]+){{0,{MAX_DEPTH}}}", key) or not text.strip():
        raise BadInput(f"`{override}` is no override. Write dotted.key=value, such as optimizer.lr=1e-6.")
    lists_sets = key in _SETS and re.match(r"\s*\[\s*\{", text)
    value = text if _takes_text(key) and text != "null" and not lists_sets else _parse(text, f"The value of `{key}`")
    for part in reversed(key.split(".")):
        value = {part: value}
    assert isinstance(value, dict)
    return value


def _merged(base: Tree, changes: Tree, prefix: str = "") -> Tree:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), list) and f"{prefix}{key}" in _SETS:
            merged[key] = _merged_sets(base[key], value, f"{prefix}{key}")
        elif isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merged(base[key], value, f"{prefix}{key}.")
        else:
            merged[key] = value
    return merged


def _merged_sets(sets: list[Any], changes: Tree, key: str) -> list[Any]:
    """`changes` has settings by the name of their set, as from data.train.sums.weight=2."""
    names = [one.get("name") if isinstance(one, dict) else None for one in sets]
    for name in (name for name, own in changes.items() if name not in names or not isinstance(own, dict)):
        listed = some_of(map(str, names), 20)
        raise BadInput(f"`{key}.{name}` is not a setting. Write {key}.NAME.KEY, where the sets' names are {listed}.")
    return [
        _merged(one, changes[name]) if isinstance(name, str) and name in changes else one
        for one, name in zip(sets, names, strict=True)
    ]


def _anchored(tree: Tree, folder: Path) -> Tree:
    """Makes the paths in `tree` absolute. Values of the wrong type are left for validation to name."""
    for dotted in _PATH_KEYS:
        section, _, key = dotted.rpartition(".")
        holder = tree.get(section) if section else tree
        if isinstance(holder, dict) and _is_text(holder.get(key)):
            holder[key] = _anchored_path(holder[key], folder, may_be_on_hub=dotted in _SETS)
        elif isinstance(holder, dict) and dotted in _SETS and isinstance(sets := holder.get(key), list | dict):
            for one in (one for one in (sets.values() if isinstance(sets, dict) else sets) if isinstance(one, dict)):
                _anchor_functions(one, folder)
                if _is_text(one.get("source")):
                    one["source"] = _anchored_path(one["source"], folder, may_be_on_hub=True)
    cluster = tree.get("cluster")
    if isinstance(cluster, dict) and _is_text(cluster.get("py_executable")):
        # Without following links: an environment's Python is a link to the one that it was made from.
        cluster["py_executable"] = os.path.normpath(folder / os.path.expanduser(cluster["py_executable"]))  # noqa: PTH111
    tracker = tree["track"].get("mlflow") if isinstance(tree.get("track"), dict) else None
    if isinstance(tracker, dict) and _is_text(tracker.get("uri")) and not names_a_variable(tracker["uri"]):
        tracker["uri"] = _anchored_uri(tracker["uri"], folder)
    for section, key in (("model", "name"), ("model", "base"), ("teacher", "name")):
        if isinstance(holder := tree.get(section), dict) and _is_text(holder.get(key)):
            holder[key] = _anchored_model(holder[key], folder)
    if isinstance(algorithm := tree.get("algorithm"), dict):
        algorithm |= {key: _anchored_code(algorithm[key], folder) for key in ("advantage", "loss") if key in algorithm}
    _anchor_functions(tree, folder)
    return tree


def _anchored_path(path: str, folder: Path, *, may_be_on_hub: bool) -> str:
    if path.startswith(_NOT_A_PATH):
        return path
    return HUB + path if may_be_on_hub and is_hub_name(path, folder) else absolute(path, folder)


def _anchored_model(name: str, folder: Path) -> str:
    """`RUN/best` is a path too, although there is no such folder."""
    path = absolute(name, folder)
    place = re.sub(r"/(best|last)$", "", path) if "/" in name else path
    return path if name.startswith((".", "/", "~")) or os.path.isdir(place) else name  # noqa: PTH112


def _anchor_functions(tree: Tree, folder: Path) -> None:
    """Those of a recipe, or of one of its sets."""
    for key in ("rewards", "tools"):
        if isinstance(named := tree.get(key), str | list):
            tree[key] = [_anchored_code(entry, folder) for entry in ([named] if isinstance(named, str) else named)]
    for key in ("environment", "agent"):
        if played := tree.get(key):
            tree[key] = _anchored_code({"name": played} if _is_text(played) else played, folder)


def _anchored_uri(uri: str, folder: Path) -> str:
    path = mlflow_path(uri)
    if not path or path.startswith("/"):
        return uri
    if database := _SQLITE_URI.fullmatch(uri):
        return database["start"] + absolute(path, folder) + (database["options"] or "")
    return Path(absolute(path, folder)).as_uri()


def _anchored_code(entry: Any, folder: Path) -> Any:
    if isinstance(entry, dict) and _is_text(entry.get("name")):
        args = entry.get("args")
        if entry["name"] == "reward_model" and isinstance(args, dict) and _is_text(args.get("model")):
            return entry | {"args": args | {"model": _anchored_model(args["model"], folder)}}
        return entry | {"name": _anchored_code(entry["name"], folder)}
    if _is_text(entry) and ".py:" in entry:
        file, _, function = entry.rpartition(":")
        return f"{absolute(file, folder)}:{function}"
    return entry


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def absolute(path: str, folder: Path) -> str:
    if "\0" in path:
        raise BadInput(f"The path {path!r} holds a null character.")
    return os.path.realpath(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
