"""The check of a node's driver. It runs in a child process on that node."""

from collections import Counter

import torch

from gpu.doctor.results import LeftOut
from gpu.machine.cards import find_cards
from gpu.machine.driver import cuda_error, require_usable_cards
from gpu.machine.fault import MachineFault


def driver(used: int | None, is_required: bool) -> str:
    """Launches a kernel on the first `used` cards, or on all."""
    used = used or torch.cuda.device_count() or 1
    require_usable_cards(used)
    if error := cuda_error():
        if not is_required:
            raise LeftOut("No NVIDIA GPU is visible on this machine.")
        raise MachineFault(
            f"Torch finds no GPU: {error}.",
            "Look at CUDA_VISIBLE_DEVICES and at what the job or container was given, or set `cluster.device=cpu`.",
        )
    for index in range(used):
        torch.ones(1024, device=f"cuda:{index}").sum()
        torch.cuda.synchronize(index)
    kinds = Counter(torch.cuda.get_device_name(index) for index in range(used))
    version = f" with the driver {cards.driver}" if (cards := find_cards()) and cards.driver else ""
    listed = ", ".join(f"{count} x {name}" for name, count in kinds.items())
    return f"Torch {torch.__version__} runs on {listed}{version}."
