"""The time and memory of a step in grpoflow (the whole flow) and in a rival, one after the other on the same work."""

import argparse
import json
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.floor import floor_seconds, measure_rates
from benchmarks.source_tree import COMMAND, path_variable
from benchmarks.watch import watch
from benchmarks.workload import WORK, prepare
from checkpoints.run_folder import RunFolder
from gpu.preflight.model_survey import read_architecture
from gpu.processes.variables import child_environment

WARM_UP = 1
STAGES = ("generate", "score", "train")


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


class Bench:
    def __init__(self, work, folder, steps, dtype, echo=False):
        self.work, self.folder, self.steps, self._dtype, self._echo = work, folder, steps, dtype, echo
        self._env = child_environment() | path_variable() | ({} if work.on_gpu else {"CUDA_VISIBLE_DEVICES": "-1"})

    def grpoflow(self, label, *overrides, saves=True):
        """Without `saves`, the run is killed once its steps are timed, before it writes a checkpoint."""
        # Two more steps: one that saves a checkpoint, and one during which that is written.
        run, steps, every = RunFolder(self.folder / label), self.steps + 2, self.steps + (1 if saves else 2)
        settings = [f"steps={steps}", f"checkpoint.every={every}", f"model.dtype={self._dtype}"]
        settings += [f"output={run.path}", "publish.enabled=false", *overrides]
        is_timed = None if saves else lambda: len(run.metrics.read()) >= self.steps
        done = self._watch(*COMMAND, "run", self.folder / "recipe.yaml", *settings, until=is_timed)
        if done.status:
            sys.exit(done.output[-3000:])
        first, *_, saving, last = metrics = run.metrics.read()
        lines = metrics[WARM_UP : self.steps]
        step = median(line["time/step"] for line in lines)
        rest = median(line["time/step"] - sum(line[f"time/{stage}"] for stage in STAGES) for line in lines)
        split = ", ".join(f"{stage} {median(line[f'time/{stage}'] for line in lines):.2f} s" for stage in STAGES)
        start = run.rollouts.path(1).stat().st_mtime - first["time/generate"] - first["time/score"] - done.began
        peak = done.peak_gigabytes(run.rollouts.path(self.steps + 1).stat().st_mtime if saves else math.inf)
        print(f"grpoflow ({label}) on {run.read_record().hardware}")
        print(f"  step {step:.2f} s: {split}; refit, journal and orchestration {rest:.2f} s ({rest / step:.1%})")
        print(f"  {last['length/mean']:.1f} new tokens; logprob_error {last['logprob_error']:.3f}")
        print(f"  peak memory {peak:.1f} GB; the first step began after {start:.0f} s")
        if saves:
            stall = saving["time/step"] + last["time/step"] - 2 * step
            print(f"  two checkpoints add {stall:.2f} s to their steps, and the peak is {done.peak_gigabytes():.1f} GB")
        return Cost(step, peak)

    def trl(self, microbatch):
        arguments = self.folder, self.steps, microbatch, self._dtype
        done = self._watch(sys.executable, "-m", "benchmarks.trl_side", *arguments)
        if "OutOfMemoryError" in done.output:
            print(f"TRL, micro-batch {microbatch}: out of memory")
            return Cost(float("inf"), float("inf"))
        if done.status:
            sys.exit(done.output[-3000:])
        result = json.loads((self.folder / "trl.json").read_text())
        cost = Cost(median(result["seconds"][WARM_UP:]), done.peak_gigabytes())
        print(f"TRL, micro-batch {microbatch}: step {cost.seconds:.2f} s; {result['length']:.1f} new tokens; ", end="")
        print(f"peak memory {cost.gigabytes:.1f} GB")
        return cost

    def print_floor(self, label):
        rates = measure_rates("cuda" if self.work.on_gpu else "cpu")
        groups = RunFolder(self.folder / label).rollouts.read(self.steps).groups
        floor = floor_seconds(groups, read_architecture(self.folder / "model"), rates)
        print(f"Floor at {rates.operations / 1e9:,.0f} GFLOP/s and {rates.bytes / 1e9:,.0f} GB/s: ", end="")
        print(f"step {sum(floor.values()):.2f} s: generate {floor['generate']:.2f} s, train {floor['train']:.2f} s")

    def _watch(self, *command, until=None):
        return watch(list(map(str, command)), on_gpu=self.work.on_gpu, until=until, echo=self._echo, env=self._env)


RIVALS = {
    "trl": lambda bench: min(map(bench.trl, bench.work.trl_microbatches), key=lambda cost: cost.seconds),
    "megatron": lambda bench: bench.grpoflow("megatron", "trainer.backend=megatron"),
    "tenfold": lambda bench: bench.grpoflow("tenfold", f"rollout.prompts={10 * bench.work.prompts}"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK, nargs="?", default="cpu")
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="of both sides' passes")
    parser.add_argument("--against", choices=RIVALS, nargs="*", default=["trl"], help="tenfold: ten times the prompts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(WORK[arguments.work], Path(name), arguments.steps, arguments.dtype)
        prepare(bench.work, bench.folder)
        ours = bench.grpoflow("fsdp")
        for rival in arguments.against:
            theirs = RIVALS[rival](bench)
            time, memory = theirs.seconds / ours.seconds, theirs.gigabytes / ours.gigabytes
            print(f"{rival} takes {time:.2f} times the time and {memory:.2f} times the memory.")
        bench.print_floor("fsdp")  # Last, as this process then holds some of the GPU.


if __name__ == "__main__":
    main()
