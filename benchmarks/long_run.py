"""Memory, step time and orchestration's cost over a long run of a tiny model: python -m benchmarks.long_run [STEPS].

It uses the configured Prefect server, such as that of `grpoflow up`, or else an embedded one.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import psutil

from tests.support.models import save_tiny_model
from tests.support.project import Project

STAGES = ("generate", "score", "train", "refit", "checkpoint")


def main(steps):
    with tempfile.TemporaryDirectory() as name:
        project = Project(Path(name), save_tiny_model("llama", Path(name) / "model"))
        flow, memory = (
            project.start("run", "recipe.yaml", f"steps={steps}", "checkpoint.every=50", "evaluate.every=50"),
            {},
        )
        while flow.poll() is None:
            if 0 < (step := project.step()) < steps:
                pids = {"flow": flow.pid, **{role: project.worker(role).pid for role in ("trainer", "scorer")}}
                memory[step] = {role: round(psutil.Process(pid).memory_info().rss / 1e6) for role, pid in pids.items()}
            time.sleep(1)
        if flow.returncode:
            sys.exit(project.output)
        lines = project.folder.metrics.read()[1:]
    for start in range(0, steps, steps // 5):
        part = lines[start : start + steps // 5]
        whole = fmean(line["time/step"] for line in part)
        stages = fmean(sum(line.get(f"time/{stage}", 0) for stage in STAGES) for line in part)
        held = memory[max(step for step in memory if step <= part[-1]["step"])]
        print(f"to step {part[-1]['step']}: {whole:.3f} s a step, {whole - stages:.3f} s outside stages; MB: {held}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
