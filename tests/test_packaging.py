"""The installed product, outside the checkout: on the oldest Python, without vLLM, and so with the newest Prefect."""

import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.deployed import up
from tests.support.needs import REPOSITORY, require_program

pytestmark = [pytest.mark.slow, pytest.mark.ray, pytest.mark.timeout(1800)]


def test_the_wheel_and_a_git_url_install_and_run(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    program = shutil.which("uv", path=REPOSITORY / ".tools" / "bin") or require_program("uv")

    def uv(*arguments):
        subprocess.run([program, "--quiet", *arguments], cwd=folder, check=True)

    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, REPOSITORY)
    uv("venv", "--python", "3.11")
    # The same torch, whose gigabytes of CUDA libraries are then in uv's cache already.
    uv("pip", "install", next(folder.glob("*.whl")), f"torch=={version('torch').partition('+')[0]}")
    assert not list(folder.glob(".venv/lib/*/site-packages/vllm"))
    project.program = folder / ".venv" / "bin" / "grpoflow"
    project.add_modules_named_like_ours()
    with up(project) as deployed:
        run_id = deployed.run("grpo/train", recipe="recipe.yaml", overrides=["output=from-wheel"])
        assert deployed.ended(run_id)["type"] == "COMPLETED"

    uv("pip", "install", "--reinstall-package", "grpoflow", f"git+file://{REPOSITORY}")
    assert "Finished 4 steps" in project.command("run", "recipe.yaml")
    assert "is whole" in project.command("verify", "from-wheel")
    shutil.rmtree(folder)
