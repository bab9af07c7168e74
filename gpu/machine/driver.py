"""Refuses NVIDIA cards that torch cannot use. Torch only warns of them, and the run would train on the CPU."""

import re

import torch

from gpu.cluster.topology import node_name
from gpu.machine.cards import Cards, are_hidden, find_cards
from gpu.machine.fault import MachineFault

# The first driver for each major version of CUDA. It also runs that version's later releases.
_FIRST_DRIVER = {12: 525, 13: 580}
_OTHER_BUILD = "install a torch that is built for {} (https://pytorch.org/get-started/locally/)"
_OR_CPU = "To train on the CPU instead, set `cluster.device=cpu`."


def require_usable_cards(used: int = 1) -> None:
    """Passes on a machine without cards, or whose cards are hidden. Of several, it examines the first `used`."""
    if are_hidden():
        return
    if (error := cuda_error()) is None:
        for index in range(min(used, torch.cuda.device_count())):
            _require_kernels(index)
    elif (cards := find_cards()) and not are_hidden(cards.count):
        cause, remedy = _diagnose(cards, error)
        raise MachineFault(
            f"{node_name()} has {cards.count} NVIDIA GPU(s) that torch cannot use: {cause}.", f"{remedy} {_OR_CPU}"
        )


def cuda_error() -> str | None:
    """Why torch cannot compute on the first card, in torch's own words. None if it can."""
    try:
        torch.cuda.init()
        torch.cuda.mem_get_info()  # This makes a context, which fails on a card that another process has to itself.
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def _diagnose(cards: Cards, error: str) -> tuple[str, str]:
    """The cause and its remedy."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA", f"Remove it, and {_OTHER_BUILD.format('CUDA')}."
    needed = int(torch.version.cuda.partition(".")[0])
    first = _FIRST_DRIVER.get(needed)
    wanted = f"NVIDIA's driver {first} or later" if first else f"an NVIDIA driver for CUDA {needed}"
    if cards.has_mismatch:
        return (
            "the driver's kernel module and its libraries are of different versions",
            "Reboot if the driver was just updated. In a container, take any other libcuda.so.1 off LD_LIBRARY_PATH.",
        )
    if cards.lacks_module:
        return "NVIDIA's kernel module is not loaded", f"Install {wanted}, and reboot."
    is_old_module = bool(first and cards.driver and int(cards.driver.partition(".")[0]) < first)
    if cards.cuda[0] < needed if cards.cuda else is_old_module:
        driver = f"the driver {cards.driver}" if cards.driver else "the driver"
        supported = " supports CUDA up to {}.{}, and".format(*cards.cuda) if cards.cuda else ""
        return (
            f"{driver}{supported} is too old for torch {torch.__version__}, which needs CUDA {needed}",
            f"Install {wanted}. Or, on a data-centre card, put NVIDIA's cuda-compat-{needed} libraries on "
            f"LD_LIBRARY_PATH. Or {_OTHER_BUILD.format('an older CUDA')}.",
        )
    if cards.cuda is None:
        return (
            "the driver's library libcuda.so.1 is not found",
            "Run `ldconfig`, or put its folder on LD_LIBRARY_PATH. A container needs `compute` in "
            "NVIDIA_DRIVER_CAPABILITIES.",
        )
    return error, (
        "See what `nvidia-smi` and `dmesg` say. Another process may have the card to itself, and a machine with "
        "NVSwitches needs nvidia-fabricmanager running."
    )


def _require_kernels(index: int) -> None:
    """Machine code runs on later cards of its own generation, and PTX on all later cards."""
    built, (major, minor) = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)
    for kind, their_major, their_minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built)):
        if (int(their_major), int(their_minor)) <= (major, minor) and (kind == "compute" or int(their_major) == major):
            return
    if torch.version.cuda and built:
        raise MachineFault(
            f"{node_name()} has a GPU that torch cannot use: the {torch.cuda.get_device_name(index)} is "
            f"sm_{major}{minor}, and torch {torch.__version__} is built for {', '.join(built)}.",
            f"Hide that card with CUDA_VISIBLE_DEVICES, or {_OTHER_BUILD.format('it')}. {_OR_CPU}",
        )
