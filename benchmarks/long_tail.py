"""Trained tokens a second with and without partial rollouts, where the completions' lengths are log-normal."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.source_tree import COMMAND, path_variable
from benchmarks.watch import watch
from benchmarks.workload import LONG_TAILS, prepare
from checkpoints.run_folder import RunFolder
from gpu.processes.variables import child_environment

STALENESS = 4
CHOICES = {"synchronous": [], "partial": [f"rollout={{partial: true, staleness: {STALENESS}}}"]}


def tokens_a_second(folder: Path, choice: str, overrides: list[str], on_gpu: bool) -> float:
    """Over the whole run but its checkpoint, so that no token is sampled outside the time that counts."""
    run, env = RunFolder(folder / choice), child_environment() | path_variable()
    settings = [f"output={run.path}", "publish.enabled=false", "checkpoint.every=1000", *CHOICES[choice], *overrides]
    settings += ["optimizer.lr=0"]  # It costs the same, and any update would upset the model's lengths.
    env |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": "-1"}
    done = watch([*COMMAND, "run", str(folder / "recipe.yaml"), *settings], on_gpu=on_gpu, env=env)
    if done.status:
        sys.exit(done.output[-3000:])
    lines = run.metrics.read()
    total = {key: sum(line.get(key, 0) for line in lines) for key in {key for line in lines for key in line}}
    rate = total["tokens"] / (total["time/step"] - total["time/checkpoint"])
    # Towards the end of a run, there are no more prompts to fill the slots with.
    occupancy = median(line["time/decode_occupancy"] for line in lines[:-STALENESS] if "time/decode_occupancy" in line)
    lengths = [
        len(c.ids) for step in run.rollouts.steps() for g in run.rollouts.read(step).groups for c in g.completions
    ]
    print(f"{choice} on {run.require_record().hardware}")
    print(f"  {rate:.0f} tokens a second, and {occupancy:.0%} of the decode slots in use")
    print("  a step:", ", ".join(f"{s} {total[f'time/{s}'] / len(lines):.2f} s" for s in ("step", "generate", "train")))
    print(f"  lengths: median {median(lengths):.0f}, longest {max(lengths)}", end="")
    print(f"; mean age {total.get('age/mean', 0) / len(lines):.1f}")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=LONG_TAILS, nargs="?", default="cpu")
    parser.add_argument("overrides", nargs="*", help="for both runs")
    parser.add_argument("--steps", type=int, default=20, help=f"more than {STALENESS}")
    given = parser.parse_args()
    work, overrides = LONG_TAILS[given.work], [f"steps={given.steps}", *given.overrides]
    with tempfile.TemporaryDirectory() as name:
        prepare(work, Path(name))
        whole, partial = (tokens_a_second(Path(name), choice, overrides, work.on_gpu) for choice in CHOICES)
    print(f"Partial rollouts are {partial / whole:.2f} times as fast.")


if __name__ == "__main__":
    main()
