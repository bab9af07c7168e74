"""Checks grpoflow on this GPU, most important first. The same command again goes on from where it stopped."""

import argparse
import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import MODEL_VARIABLE
from benchmarks.gpu_check.results import FAILED, PASSED, SKIPPED, WAITING, Results
from benchmarks.gpu_check.runner import TESTS, Part, Runner, is_chosen
from benchmarks.source_tree import TREE, path_variable
from gpu.processes.variables import child_environment, python_module

# How many times TRL's step must take that of grpoflow.
GOALS = {"gpu": 1.8, "gpu-long-prompts": 3.5}
# Each part's time limit, and a guess at what it takes, in seconds.
SECONDS = {
    "doctor": (500, 120),
    "model": (120, 30),
    "gsm8k": (420, 220),
    "gpu/grpoflow": (300, 130),
    "gpu/trl": (360, 150),
    "gpu-long-prompts/grpoflow": (300, 130),
    "gpu-long-prompts/trl": (420, 220),
}
# Likewise the limit of a test, by a text in its name. The first that matches holds.
TEST_SECONDS = {"seven_billion": 480, "24_gb": 420, "test_on_a_gpu": 300, "": 180}
# A rehearsal never imports some of these, so they are looked for.
_RUN_MODULES = ("torch", "transformers", "triton", "ray", "prefect", "vllm", "pynvml")
_TRL_MODULES = ("torch", "transformers", "triton", "trl", "accelerate", "datasets", "liger_kernel", "vllm", "pynvml")
MODULES = {
    "doctor": ("torch", "transformers", "triton", "ray", "vllm"),
    "gsm8k": (*_RUN_MODULES, "pytest"),
    **{f"{work}/grpoflow": _RUN_MODULES for work in GOALS},
    **{f"{work}/trl": _TRL_MODULES for work in GOALS},
    TESTS: ("pytest", "pytest_timeout"),
}
_PACKAGES = {"pynvml": "nvidia-ml-py", "liger_kernel": "liger-kernel", "pytest_timeout": "pytest-timeout"}
# The doctor's own test would only repeat the first part.
CHOSEN_TESTS = ("-m", "gpu", "-k", "not test_it_passes_on_a_card_within_five_minutes")
_CARD = "import torch; p = torch.cuda.get_device_properties(0); print(f'{p.name} ({p.total_memory / 1e9:.0f} GB)')"


def main(argv=None) -> int:
    options = _parser().parse_args(argv)
    if not 0 < options.seconds < math.inf:
        _parser().error("--seconds takes a number above 0")
    kind = "gpu-check-rehearsal" if options.rehearse else "gpu-check"
    scratch = (options.scratch or Path(tempfile.gettempdir(), f"grpoflow-{os.getuid()}")).resolve() / kind
    scratch.mkdir(parents=True, exist_ok=True)
    model = scratch / "model"
    env = _environment(options.rehearse) | {MODEL_VARIABLE: str(model)}
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    card = "a CPU, as a rehearsal" if options.rehearse else _card(env)
    machine = {"card": card, "boot": boot, "rehearsal": options.rehearse}
    results = Results((options.results or Path("runs", kind)).resolve(), machine)
    if any(result["rehearsal"] != options.rehearse for result in results.latest().values()):
        _parser().error(f"a rehearsal and a real check cannot share {results.folder}")
    print(f"On {card}. The results are in {results.folder}.", flush=True)
    queue(results, options.again)
    runner = Runner(results, scratch, options.seconds, env, options.only)
    fail_for_missing_modules(results, options.only)
    runner.show_news()

    needs_model = any(runner.is_due(name) for name in SECONDS if name not in ("doctor", "model"))
    if needs_model and not model.exists() and results.status("model") != FAILED:
        results.queue(["model"])
    for name, (limit, usual) in SECONDS.items():
        # The model is listed only when it has to be built, and is then built whatever --only says.
        is_due = results.latest().get(name, {}).get("status") == WAITING if name == "model" else runner.is_due(name)
        if is_due and runner.has_time_for(usual) and (name in ("doctor", "model") or model.exists()):
            runner.run(Part(name, [*python_module("benchmarks.gpu_check.parts"), name, str(model)], limit))
        judge_goals(results)
        runner.show_news()
    if not options.only or any(not any(text in name for name in SECONDS) for text in options.only):
        runner.run_tests([*CHOSEN_TESTS, "--continue-on-collection-errors", *files_with_gpu_tests()], TEST_SECONDS)
    print(f"On {card}: {results.counts()}")
    statuses = {result["status"] for name, result in results.latest().items() if is_chosen(name, options.only)}
    if not statuses:
        _parser().error("--only matches no part and no test")
    if WAITING in statuses:
        print("The same command goes on from here.")
    return 1 if FAILED in statuses else os.EX_TEMPFAIL if WAITING in statuses else 0


def fail_for_missing_modules(results: Results, only: list[str]) -> None:
    for name, modules in MODULES.items():
        missing = [module for module in modules if importlib.util.find_spec(module) is None]
        if missing and results.status(name) == WAITING and is_chosen(name, only):
            packages = ", ".join(_PACKAGES.get(module, module) for module in missing)
            remedy = f"Run `make dev-benchmark`, or put {packages} on PYTHONPATH. Then use --again."
            results.add(name, FAILED, f"Python cannot find {', '.join(missing)}. {remedy}")


def files_with_gpu_tests() -> list[str]:
    """The others import what a GPU's host need not have, such as a browser's driver."""
    files = sorted((TREE / "tests").rglob("test_*.py"))
    return [str(file) for file in files if re.search(r"mark\.gpu\b|\bDEVICES\b", file.read_text())]


def judge_goals(results: Results) -> None:
    for work, goal in GOALS.items():
        ours, theirs = (results.latest()[f"{work}/{side}"] for side in ("grpoflow", "trl"))
        if results.status(name := f"{work}/goal") != WAITING or WAITING in (ours["status"], theirs["status"]):
            continue
        if FAILED in (ours["status"], theirs["status"]):
            results.add(name, SKIPPED, "One side has failed.")
            continue
        ratio = theirs["step_seconds"] / ours["step_seconds"]
        text = f"{ratio:.2f} times the speed of TRL. The goal is {goal}."
        if ours["rehearsal"]:
            results.add(name, SKIPPED, f"{text} A rehearsal is not judged.", ratio=ratio)
        elif ours["boot"] != theirs["boot"]:
            # Times from two machines cannot be compared, so the goal waits until this one has measured both.
            results.queue([side["name"] for side in (ours, theirs) if side["boot"] != results.machine["boot"]])
        else:
            results.add(name, PASSED if ratio >= goal else FAILED, text, ratio=ratio)


def queue(results: Results, again: list[str] | None) -> None:
    """Lists what has no result yet. With `again`, also what has one of those texts in its name, or else has failed."""
    known, goals = results.latest(), [f"{work}/goal" for work in GOALS]
    names = [name for name in (*SECONDS, *goals, TESTS) if name not in known and name != "model"]
    if again is not None:
        names += [name for name in known if (is_chosen(name, again) if again else known[name]["status"] == FAILED)]
    for work in GOALS:
        if f"{work}/goal" in names:
            names.append(f"{work}/grpoflow")
        if {f"{work}/grpoflow", f"{work}/trl"} & {*names}:
            names.append(f"{work}/goal")
    if any(name.endswith(".py") for name in names):  # A file that could not be collected.
        names.append(TESTS)
    results.queue(dict.fromkeys(names))


def _environment(is_rehearsal: bool) -> dict[str, str]:
    # Unbuffered, or a process that is killed takes its last output with it.
    env = child_environment() | {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "PYTHONUNBUFFERED": "1"}
    env = {name: value for name, value in env.items() if not name.startswith(("PREFECT_API", "PYTHONDONTWRITE"))}
    # An installed wheel has neither the benchmarks nor the tests.
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TREE), path_variable().get("PYTHONPATH")]))
    return env | {"CUDA_VISIBLE_DEVICES": "-1"} if is_rehearsal else env


def _card(env: dict[str, str]) -> str:
    """From another process, as this one must hold nothing of the GPU."""
    done = subprocess.run([sys.executable, "-c", _CARD], env=env, capture_output=True, text=True, timeout=120)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        _parser().exit(2, f"torch finds no GPU: {cause}\nWith --rehearse, the check runs on a CPU.\n")
    return done.stdout.strip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="default: runs/gpu-check")
    parser.add_argument("--seconds", type=float, default=520, help="the time budget of this call (default: 520)")
    parser.add_argument("--again", nargs="*", metavar="TEXT", help="repeat what failed, or what has TEXT in its name")
    parser.add_argument("--only", nargs="+", default=[], metavar="TEXT", help="run only what has TEXT in its name")
    parser.add_argument(
        "--scratch", type=Path, metavar="FOLDER", help="for the model and the runs (default: in TMPDIR)"
    )
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with a tiny model")
    return parser


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command goes on from here.")
