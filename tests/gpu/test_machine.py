"""A machine whose cards torch cannot use, or on which Triton cannot compile, is refused before anything starts."""

import errno
import os
import pickle
import sysconfig

import pytest
import torch

from checkpoints.inputs import read_inputs
from gpu.machine import cards
from gpu.machine.compiler import require_compiler
from gpu.machine.driver import require_usable_cards
from gpu.machine.fault import MachineFault
from gpu.preflight import probe
from grpo.config.recipe_files import load_recipe
from tests.support.needs import require_program
from tests.support.old_driver import write_nvidia_smi

H100 = "NVIDIA H100 80GB HBM3"


class Machine:
    """One on which torch's CUDA does not start, and that has no sign of a card yet."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._patch = folder, monkeypatch
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(cards, "_PCI_DEVICES", folder / "pci")
        monkeypatch.setattr(cards, "_DEVICE_FILES", folder)
        monkeypatch.setattr(torch.cuda, "init", self._fail)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        self.nvidia_smi("No devices were found", 6)
        self.libcuda(None, 0, None)

    @staticmethod
    def _fail():
        raise RuntimeError("Error 802: system not yet initialized\nand more")

    def nvidia_smi(self, printed, status=0):
        self._patch.setenv("PATH", write_nvidia_smi(self._folder, printed, status))

    def libcuda(self, *answers):
        self._patch.setattr(cards, "_ask_libcuda", lambda: answers)

    def on_the_bus(self, kind, module=None):
        (device := self._folder / "pci" / kind).mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(f"{kind}\n")
        if module:
            (device / "driver").symlink_to(self._folder / module)

    def torch_starts(self, capabilities, built):
        for name, answer in {
            "init": lambda: None,
            "mem_get_info": lambda: (1, 1),
            "device_count": lambda: len(capabilities),
            "get_device_capability": capabilities.__getitem__,
            "get_device_name": lambda at: f"card {at}",
            "get_arch_list": built.split,
        }.items():
            self._patch.setattr(torch.cuda, name, answer)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def refusal(check=require_usable_cards, *arguments):
    with pytest.raises(MachineFault) as caught:
        check(*arguments)
    fault = pickle.loads(pickle.dumps(caught.value))  # As it comes from a worker.
    assert fault.remedy and str(fault) == f"{fault.finding} {fault.remedy}"
    return str(fault)


@pytest.mark.parametrize(
    ("listed", "libcuda", "expected"),
    [
        (f"{H100}, 550.54.15", (0, 1, (12, 4)), "550.54.15 supports CUDA up to 12.4, and is too old"),
        (f"{H100}, 575.57.08", (None, 0, None), "driver 580 or later"),
        ("", (0, 2, (12, 8)), "has 2 NVIDIA GPU(s)"),
        ("Failed to initialize NVML: Driver/library version mismatch", (None, 0, None), "Reboot"),
        (f"{H100}, 580.65.06", (803, 0, (13, 0)), "are of different versions"),
        (f"{H100}, 580.65.06", (None, 0, None), "libcuda.so.1 is not found"),
        (f"{H100}, 580.65.06", (802, 0, (13, 0)), "Error 802: system not yet initialized. "),
    ],
)
def test_a_card_that_torch_cannot_use_is_refused_with_its_cause(machine, listed, libcuda, expected):
    machine.nvidia_smi(listed)
    machine.libcuda(*libcuda)
    assert expected in refusal()
    assert "cluster.device=cpu" in refusal()


def test_a_torch_without_cuda_is_refused_on_a_machine_with_a_card(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    require_usable_cards()
    machine.nvidia_smi(f"{H100}, 580.65.06")
    assert "is built without CUDA" in refusal()


def test_a_card_without_a_kernel_module_is_refused_and_one_that_is_not_ours_is_not(machine, tmp_path, monkeypatch):
    machine.libcuda(100, 0, (12, 4))  # Libraries alone, as on a login node.
    machine.on_the_bus("0x040300")  # A card's sound device.
    machine.on_the_bus("0x030200", "nvidia")  # The host's, seen from a container.
    (tmp_path / "nvidia0").touch()
    assert "too old" in refusal()

    def withheld(*_):
        raise PermissionError(errno.EPERM, "by the job's control group")

    monkeypatch.setattr(os, "open", withheld)
    require_usable_cards()
    machine.on_the_bus("0x030000", "nouveau")
    assert "kernel module is not loaded" in refusal()


def test_hiding_the_cards_is_obeyed(machine, monkeypatch):
    machine.nvidia_smi(f"{H100}, 550.54.15\n{H100}, 550.54.15")
    for hiding in ("", "-1", "NoDevFiles", "2", "-1,0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hiding)
        require_usable_cards()
    for showing in ("0", "1,-1", "GPU-8932f937"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", showing)
        assert "too old" in refusal()


def test_an_old_driver_on_which_torch_does_start_is_fine_and_a_card_without_kernels_is_not(machine):
    machine.nvidia_smi(f"{H100}, 535.183.01")  # With NVIDIA's libraries for forward compatibility.
    machine.torch_starts([(8, 9), (10, 3), (13, 0), (7, 0)], "sm_75 sm_80 sm_90a sm_100 compute_120")
    require_usable_cards(3)
    assert "the card 3 is sm_70" in refusal(require_usable_cards, 4)
    machine.torch_starts([(12, 0)], "sm_80 sm_90")
    assert "is sm_120" in refusal()


def test_choosing_the_cpu_or_other_nodes_is_obeyed(machine, project):
    def plan(*overrides):
        return probe.survey(read_inputs(load_recipe(str(project.recipe), overrides), project.path, None)).plan

    machine.nvidia_smi(f"{H100}, 550.54.15")
    assert "too old" in refusal(plan) and "too old" in refusal(plan, "cluster.device=cuda")
    assert plan("cluster.device=cpu").device == "cpu"
    assert plan("cluster.kind=ray", "generator.backend=torch").device == "cuda"


@pytest.mark.slow
def test_check_refuses_a_gpu_without_a_compiler(project, null_gpu):
    project.env |= null_gpu | {"CC": "/absent/gcc"}
    shown = project.command("check", "recipe.yaml", "trainer.compile=false", "generator.backend=torch", status=2)
    assert "Triton" in shown and "C compiler `/absent/gcc`" in shown


def test_each_thing_that_tritons_build_lacks_is_named(null_gpu, tmp_path, monkeypatch):
    def compiler_without(unwanted):
        (script := tmp_path / "cc").write_text(
            f'#!/bin/sh\nfor a; do shift; [ "$a" = "{unwanted}" ] || set -- "$@" "$a"; done\nexec {real} "$@"\n'
        )
        script.chmod(0o755)
        return str(script)

    real = require_program("cc")
    for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"):
        monkeypatch.setenv(name, null_gpu[name])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    require_compiler()  # What this has built must not hide the faults below.
    monkeypatch.setenv("CC", compiler_without(f"-I{sysconfig.get_path('include')}"))
    assert "(Python.h) are missing" in refusal(require_compiler)
    monkeypatch.setenv("CC", "false")
    assert "building with the C compiler false failed" in refusal(require_compiler)
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    assert "there is no C compiler" in refusal(require_compiler)
