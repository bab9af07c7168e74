"""A pytest plugin that leaves out the tests that have a result, and records the others as they end."""

import os
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.gpu_check.results import FAILED, PASSED, SKIPPED, WAITING
from benchmarks.gpu_check.runner import RUNNING, TESTS, is_chosen, results_of_the_caller
from checkpoints.files import write_whole


def pytest_configure(config):
    config.pluginmanager.register(Recorder())


class Recorder:
    def __init__(self):
        self._results, self._only = results_of_the_caller()
        self._running, self._reports, self._uncollected = Path.cwd().with_name(RUNNING), [], []

    def pytest_collectreport(self, report):
        if report.failed:
            self._uncollected.append(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        """One case of every test comes before the second of any, since time may run out."""
        seen, turn = Counter(), {}
        for item in items:
            seen[test := item.nodeid.partition("[")[0]] += 1
            turn[item] = seen[test]
        items.sort(key=turn.get)
        known, names = self._results.latest(), [item.nodeid for item in items]
        self._results.queue([name for name in names if name not in known])
        for name, result in known.items():
            if "::" in name and result["status"] == WAITING and name not in names:
                self._results.add(name, SKIPPED, "There is no such test any more.")
        for file in self._uncollected:
            self._results.add(file, FAILED, "It cannot be collected. See output.log.")
        for file in {name for name in known if name.endswith(".py")} - {*self._uncollected}:
            self._results.add(file, PASSED, "It no longer fails to be collected.")
        self._results.add(TESTS, PASSED if items else FAILED, f"{len(items)} are collected.")
        waiting = {name for name, result in self._results.latest().items() if result["status"] == WAITING}
        items[:] = [item for item in items if item.nodeid in waiting and is_chosen(item.nodeid, self._only)]
        os.chdir(config.rootpath)

    def pytest_runtest_logstart(self, nodeid):
        self._reports = []
        write_whole(self._running, nodeid)

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)
        if report.failed:  # pytest itself would show it only at an end that may never come.
            print(f"\n----- {report.nodeid} -----\n{report.longreprtext}\n{report.capstderr}", flush=True)

    def pytest_runtest_logfinish(self, nodeid):
        seconds = sum(report.duration for report in self._reports)
        if failed := [report for report in self._reports if report.failed]:
            crash = getattr(failed[0].longrepr, "reprcrash", None)
            cause = (crash.message if crash else failed[0].longreprtext).strip().partition("\n")[0]
            self._results.add(nodeid, FAILED, cause[:200], seconds)
            if "CUDA error" in failed[0].longreprtext:
                pytest.exit("After a CUDA error, every later call in this process would fail too.")
        elif skipped := [report for report in self._reports if report.skipped]:
            reason = skipped[0].longrepr[2] if isinstance(skipped[0].longrepr, tuple) else "It is expected to fail."
            self._results.add(nodeid, SKIPPED, reason.removeprefix("Skipped: "), seconds)
        else:
            self._results.add(nodeid, PASSED, "", seconds)
