"""The time of a step in grpoflow (the whole flow) and in TRL or on megatron, one after the other on the same work."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median

from benchmarks.workload import WORK, prepare
from checkpoints.run_folder import RunFolder
from gpu.environment import child_environment

WARM_UP = 1


def time_grpoflow(folder, steps, env, backend):
    # One more step, because the last one also saves a checkpoint.
    command = [Path(sys.executable).with_name("grpoflow"), "run", "recipe.yaml", f"steps={steps + 1}"]
    command += [f"trainer.backend={backend}", f"output={backend}"]
    subprocess.run([*command, "publish.enabled=false"], cwd=folder, env=env, check=True, stdout=subprocess.DEVNULL)
    run = RunFolder(folder / backend)
    lines, groups = run.metrics.read()[WARM_UP:steps], run.rollouts.read(steps).groups
    seconds = {
        stage: median(line[f"time/{stage}"] for line in lines)
        for stage in ("step", "generate", "score", "train", "refit")
    }
    length = fmean(len(completion.ids) for group in groups for completion in group.completions)
    split = ", ".join(f"{stage} {value:.2f} s" for stage, value in seconds.items())
    print(f"grpoflow on {backend}: {split}; {len(groups[0].prompt_ids)} + {length:.1f} tokens")
    return seconds["step"]


def time_trl(name, folder, steps, microbatch, env):
    command = [sys.executable, "-m", "benchmarks.trl_side", name, folder, str(steps), str(microbatch)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if "OutOfMemoryError" in done.stderr:
        print(f"TRL, micro-batch {microbatch}: out of memory")
        return float("inf")
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    result = json.loads((folder / "trl.json").read_text())
    seconds = median(result["seconds"][WARM_UP:])
    print(f"TRL, micro-batch {microbatch}: step {seconds:.2f} s; {result['length']:.1f} new tokens")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=WORK, nargs="?", default="cpu")
    parser.add_argument("--steps", type=int, default=4, help="the first is warm-up")
    parser.add_argument("--against", choices=("trl", "megatron"), default="trl")
    arguments = parser.parse_args()
    work = WORK[arguments.work]
    env = child_environment() | ({} if work.on_gpu else {"CUDA_VISIBLE_DEVICES": "-1"})
    with tempfile.TemporaryDirectory() as name:
        prepare(work, Path(name))
        ours = time_grpoflow(Path(name), arguments.steps, env, "fsdp")
        if arguments.against == "megatron":
            theirs = time_grpoflow(Path(name), arguments.steps, env, "megatron")
            print(f"A step on megatron takes {theirs / ours:.2f} times as long as on fsdp.")
            return
        theirs = min(time_trl(arguments.work, Path(name), arguments.steps, size, env) for size in work.trl_microbatches)
    print(f"grpoflow is {theirs / ours:.2f} times as fast as TRL at its best.")


if __name__ == "__main__":
    main()
