"""Where `track.mlflow.uri` leads, and what is refused before a run."""

import sys

import pytest

from gpu.preflight.preflight import preflight
from grpo.config.recipe_files import load_recipe
from grpo.errors import BadInput
from tests.support.needs import require_module


def recipe_with(project, uri):
    return load_recipe("recipe.yaml", [f"track.mlflow.uri='{uri}'"], workdir=project.path)


@pytest.mark.parametrize(
    ("given", "anchored"),
    [
        ("sqlite:///mlflow.db", "sqlite:///HERE/mlflow.db"),
        ("sqlite+pysqlite:///a/b.db?timeout=9", "sqlite+pysqlite:///HERE/a/b.db?timeout=9"),
        *((given, "file://HERE/mlruns") for given in ("mlruns", "./mlruns", "file:mlruns", "file://./mlruns")),
        *((given, given) for given in ("sqlite:////a.db", "/mlruns", "file:///mlruns", "databricks", "http://a:1/b")),
    ],
)
def test_a_relative_location_starts_where_other_paths_do(project, given, anchored):
    assert recipe_with(project, given).track.mlflow.uri == anchored.replace("HERE", str(project.path))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("sqlite://", "names no file"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite:///recipe.yaml/mlflow.db", "not a folder"),
        ("sqlite:///.", "not a database file"),
        ("recipe.yaml", "not a folder"),
        ("127.0.0.1:5000", "http://HOST:PORT"),
        ("mysql+pymysql://user:secret@127.0.0.1/db", "driver pymysql"),
        ("mysql+unknown://user:secret@127.0.0.1/db", "no database URL"),
    ],
)
def test_a_location_that_mlflow_cannot_serve_is_refused_before_the_run(project, monkeypatch, uri, message):
    require_module("mlflow")
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(BadInput, match=message) as refusal:
        preflight(recipe_with(project, uri), project.path)
    assert "secret" not in str(refusal.value)
