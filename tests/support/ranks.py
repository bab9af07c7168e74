"""Runs a function in each of several new processes, which have joined one group."""

import multiprocessing
import os
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from unittest import mock

from gpu.workers import ranks
from gpu.workers.rendezvous import GroupRank
from tests.support import parts
from tests.support.forked_cluster import CONTEXT


def on_ranks(size, device, function, *arguments):
    context = CONTEXT if device == "cpu" else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        places = [GroupRank(rank, size, Path(folder, "rendezvous")) for rank in range(size)]
        futures = [pool.submit(_joined, place, device, function, arguments) for place in places]
        try:
            for future in wait(futures, 600, FIRST_EXCEPTION).done:
                future.result()
            return [future.result(0) for future in futures]
        finally:
            for process in pool._processes.values():
                process.kill()


def plan_for_ranks(size, folder, *overrides, device):
    """A plan gives each rank a GPU of its own, and `on_ranks` puts all on the first. So it counts `size` times."""
    if device == "cpu":
        return parts.plan_for(folder, *overrides)
    found = parts.find_hardware()
    with mock.patch.object(parts, "find_hardware", lambda: replace(found, gpu_ids=found.gpu_ids[:1] * size)):
        return parts.plan_for(folder, *overrides, device=device)


def _joined(place, device, function, arguments):
    # With host ids of their own, NCCL lets two ranks share one GPU.
    os.environ |= {"NCCL_HOSTID": f"rank{place.rank}", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    return function(ranks.join(place, device), *arguments)


def arrays(named):
    return {name: tensor.float().cpu().numpy().copy() for name, tensor in named}
