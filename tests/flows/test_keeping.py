"""A run deletes or replaces only what is its own."""

import shutil

import pytest

from checkpoints.publishing.receipt import read_receipt
from checkpoints.run_folder import RunFolder
from flows.publication import publish
from flows.training import grpo
from grpo.errors import BadInput
from tests.flows.test_resume import interrupt, undisturbed

pytestmark = pytest.mark.slow

QUICK = "steps=1", "data.eval=null"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_milestones_outlast_the_override_that_kept_them(project, inline):
    settings = "checkpoint={every: 1, keep: 1}", "steps=5", "data.eval=null"
    interrupt(project, inline, "train", 3, *settings, "checkpoint.keep_every=1")
    interrupt(project, inline, "train", 2, *settings)
    project.flow(*settings)
    assert project.folder.checkpoints.steps() == [1, 2, 5]


@pytest.mark.parametrize("how", ["resume", "run"])
def test_a_copy_goes_on_by_itself(project, inline, grpoflow, monkeypatch, tmp_path_factory, how):
    expected = undisturbed(project)
    project.flow("steps=2", "checkpoint.keep=1", f"publish.to={project.path / 'out'}", "publish.replace=true")
    copy = shutil.copytree(project.folder.path, project.path / "copy")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    before = contents(project.folder.path) | contents(project.path / "out")
    target = str(copy if how == "resume" else copy / "recipe.yaml")
    assert "is a copy of the run in" in grpoflow(how, target, "steps=4", status=2)
    with pytest.raises(BadInput, match="is a copy of the run in"):
        publish(str(copy))
    publish(str(copy), "own")  # That writes its run.json, and not yet its recipe.yaml.
    grpoflow(how, target, "steps=4", "publish.to=null")
    assert contents(project.folder.path) | contents(project.path / "out") == before
    assert (project.weights("copy"), project.learning("copy")) == expected


def test_a_project_that_has_moved_resumes_and_still_owns_its_publication(
    project, inline, grpoflow, monkeypatch, tmp_path_factory
):
    outside = tmp_path_factory.mktemp("outside")
    monkeypatch.chdir(project.path)
    project.flow(*QUICK, "publish.to=out", "rewards=[rewards:letters]")
    monkeypatch.chdir(outside)
    moved = shutil.move(project.path, outside / "moved")
    shutil.copytree(moved / "run", moved / "copy")
    assert "which came from elsewhere" in grpoflow("resume", "moved/copy", "steps=2", status=2)
    grpoflow("resume", "moved/run", "steps=2")
    assert read_receipt(moved / "out").step == 2
    assert [p.to for p in RunFolder(moved / "run").require_record().publications] == [
        str(moved / "run" / "model"),
        str(moved / "out"),
    ]
    assert not project.path.exists()


def test_a_second_stage_goes_on_from_the_weights_that_it_started_with(project, inline, monkeypatch):
    monkeypatch.chdir(project.path)
    project.flow("steps=2", "data.eval=null", output="first")
    second = "model.name=first/model", "model.lora.rank=2", "algorithm.kl=0.1", "data.eval=null"
    project.flow(*second, output="undisturbed")
    interrupt(project, inline, "train", 4, *second)
    project.flow("steps=3", "data.eval=null", output="first")
    project.flow(*second)
    assert project.weights() == project.weights("undisturbed")
    shutil.rmtree(project.path / "first")
    project.flow(*second, f"branch_from={project.folder.checkpoints.path(2)}", output="branch")
    assert project.weights("branch") == project.weights()
    card = (project.path / "branch" / "model" / "README.md").read_text()
    assert "parent is `step-000002` of the run `run`, which came from step 2 of the run `first`, which came" in card


@pytest.mark.parametrize("to", ["model", "hf://team/model"])
def test_only_the_run_that_published_to_a_destination_replaces_it(project, inline, hub, monkeypatch, to):
    def published():
        return hub.files["team/model"]["model.safetensors"] if "://" in to else project.weights(".")

    monkeypatch.chdir(project.path)
    settings = *QUICK, f"publish.to={to}"
    project.flow(*settings)
    project.flow(*settings, "steps=2")
    reservations, branch = inline.reservations, ("steps=3", f"branch_from={project.folder.checkpoints.path(2)}")
    for other in (["seed=1"], branch, [f"model.name={project.folder.model}"]):
        with pytest.raises(BadInput, match=r"holds step 2 of the run `run`.*publish\.replace=true"):
            project.flow(*settings, *other, output="other")
    assert (inline.reservations, published()) == (reservations, project.weights())
    project.flow(*settings, *branch, "publish.replace=true", output="other")
    with pytest.raises(BadInput, match="holds step 3 of the run `other`"):
        publish("run")
    assert published() == project.weights("other")
    publish("run", replace=True)
    with pytest.raises(BadInput, match="holds step 2 of the run `run`"):
        grpo("other/recipe.yaml", ["steps=4"])
    assert published() == project.weights()


def test_a_repository_that_others_have_filled_is_refused_before_training(project, inline, hub):
    hub.files |= {"team/theirs": {"model.safetensors": b"theirs"}, "team/new": {".gitattributes": b""}}
    with pytest.raises(BadInput, match="holds files that grpoflow did not publish"):
        project.flow(*QUICK, "publish.to=hf://team/theirs")
    assert (inline.reservations, hub.commits) == (0, [])
    assert grpo(str(project.recipe), [*QUICK, "publish.to=hf://team/new"]).published_to[-1] == "hf://team/new"
