import functools
import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import settings

from gpu.processes.variables import NO_TELEMETRY

# By default, a quarter of the large libraries' import time goes to collections that find nothing.
gc.set_threshold(50_000)

# Before Prefect is imported, so that no test sees the developer's own profile or server.
for name in [name for name in os.environ if name.startswith("PREFECT_")]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(
    NO_TELEMETRY, PREFECT_HOME=tempfile.mkdtemp(prefix="grpoflow-tests-"), HF_HUB_DISABLE_PROGRESS_BARS="1"
)

# Tests keep both ends of a refit in one process. torch's flight recorder notes a group's first collective without a
# lock, so two threads that connect at the same moment can crash it.
os.environ["TORCH_FR_BUFFER_SIZE"] = "0"

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # So it is with `nohup`. A handler is not inherited.
    signal.signal(signal.SIGHUP, lambda *_: None)

os.environ["PREFECT_RESULTS_LOCAL_STORAGE_PATH"] = os.environ["PREFECT_HOME"] + "/storage"

# Prefect sets logging up when it is imported. After megatron-core's import, that would close pytest's stderr.
importlib.import_module("prefect.main")

# With flash-linear-attention installed, transformers takes its Triton kernels even for the references on the CPU.
sys.modules["fla"] = None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_unconfigure():
    shutil.rmtree(os.environ["PREFECT_HOME"], ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a tiny model of the named family, as a run's workers see it."""
    from checkpoints.base_model import fetch_model
    from checkpoints.pinned_model import pin
    from tests.support.families import save_family

    @functools.cache
    def folder_of(family):
        place = tmp_path_factory.mktemp("family")
        return pin(fetch_model(str(save_family(family, place / "published"))), place, {}).folder

    return folder_of


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random model of the named kind."""
    from tests.support.models import save_calling_model, save_tiny_model
    from tests.support.vision_models import VISION_KINDS, save_tiny_vision_model

    @functools.cache
    def folder_of(kind="llama"):
        folder = tmp_path_factory.mktemp(kind)
        if kind == "calling":
            return save_calling_model(folder)
        return (save_tiny_vision_model if kind in VISION_KINDS else save_tiny_model)(kind, folder)

    return folder_of


@pytest.fixture
def project(tmp_path, tiny):
    from tests.support.project import Project

    return Project(tmp_path, tiny())


@pytest.fixture(scope="session")
def prefect_server():
    """The variables that lead to a real server, which this process's flows use too."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from flows.embedded import PrefectSession

    with PrefectSession() as session:
        settings = {setting: session.run(setting.value) for setting in (PREFECT_API_URL, PREFECT_API_AUTH_STRING)}
        with temporary_settings(settings):
            yield {setting.name: value for setting, value in settings.items()}
        session.run(lambda: None)  # Lets the background senders finish.


@pytest.fixture
def served(project, prefect_server):
    """A project whose commands use the shared server, and leave no process behind."""
    project.env |= prefect_server
    yield project
    project.require_no_processes()


@pytest.fixture
def inline(prefect_server, monkeypatch):
    from tests.support.inline_cluster import install

    return install(monkeypatch)


@pytest.fixture(scope="session")
def vllm_on_cpu(tmp_path_factory):
    """The environment in which the real vLLM runs on a CPU."""
    from tests.support.needs import require_module
    from tests.support.vllm_cpu import plugin_environment

    require_module("vllm")
    return plugin_environment(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="session")
def null_gpu(tmp_path_factory):
    """The environment in which torch sees a GPU that computes nothing."""
    from tests.support.null_gpu import environment

    return environment(tmp_path_factory.mktemp("null-gpu"))


@pytest.fixture(scope="session")
def on_null_gpu(null_gpu):
    """Calls a function in one shared process that has that GPU, so that each kernel is compiled once."""
    from tests.support.null_gpu.process import NullGpuProcess

    with closing(NullGpuProcess(null_gpu)) as process:
        yield process.call


@pytest.fixture
def on_null_gpus(null_gpu):
    """As `on_ranks`, with such a GPU for each rank."""
    from tests.support.ranks import on_ranks

    def call(size, function, *arguments):
        with mock.patch.dict(os.environ, null_gpu):
            return on_ranks(size, "cuda", function, *arguments)

    return call


@pytest.fixture
def hub(monkeypatch):
    from tests.support.hub import running_hub

    with running_hub(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def forked(prefect_server, monkeypatch, vllm_on_cpu):
    """Flows in this process, whose workers are processes that start in an instant."""
    from tests.support.forked_cluster import install

    return install(monkeypatch, vllm_on_cpu)


@pytest.fixture
def on_ranks(vllm_on_cpu):
    from tests.support import ranks
    from tests.support.forked_cluster import start_fork_server

    start_fork_server(vllm_on_cpu)
    return ranks.on_ranks


@pytest.fixture
def grpoflow(inline, capfd):
    """Runs a command in this process, and returns what it printed."""
    from flows.cli import main

    def command(*arguments, status=0):
        capfd.readouterr()
        ended, output = main(arguments), "".join(capfd.readouterr())
        assert ended == status, output
        return output

    handler = signal.getsignal(signal.SIGTERM)
    yield command
    signal.signal(signal.SIGTERM, handler)
