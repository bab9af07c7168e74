"""A process under the null driver, which must be loaded before anything else is."""

import faulthandler
import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import psutil

from tests.support.null_gpu import counter, stand_ins


class NullGpuProcess:
    def __init__(self, env):
        self._env, self._pool = env, None

    def call(self, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
        with mock.patch.dict(os.environ, self._env):
            future = self._pool.submit(_on_an_empty_card, function, arguments)
        try:
            return future.result()
        except BrokenProcessPool:  # Host code has touched the card's memory, or the driver lacks a call.
            self.close()
            raise
        finally:
            if self._pool and future.done() and self._pool.submit(_holds_much).result():
                self.close()

    def close(self):
        pool, self._pool = self._pool, None
        if pool:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()


def _begin():
    faulthandler.enable()
    stand_ins.when_needed()


def _holds_much():
    """The libraries' caches can keep a large model alive, which would leave later tests no memory."""
    import torch

    gc.collect()
    return torch.cuda.memory_allocated() > 2**30 or psutil.Process().memory_info().rss > 6 * 2**30


def _on_an_empty_card(function, arguments):
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    capacity = counter("capacity").value
    try:
        return function(*arguments)
    finally:
        counter("capacity").value = capacity
