"""What each part does. The runner starts this module with the name of one, in a working folder of its own."""

import math
import os
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.gpu_check.results import FAILED, PASSED
from benchmarks.gpu_check.runner import log_tails, results_of_the_caller
from benchmarks.source_tree import COMMAND
from checkpoints.files import whole_folder
from checkpoints.run_folder import RunFolder

STEPS = 5
# For each check. With one that hangs, the doctor still ends within the part's limit, and says why.
DOCTOR_CHECK_SECONDS = 200
_TIMED_STEPS = 3
_TINY = {"vocab_size": 3000, "hidden_size": 384, "intermediate_size": 128, "num_hidden_layers": 2}
# TRL keeps about 3 MB a token for this model, and its state and its vLLM take half of an 80 GB card.
_TRL_BYTES_A_TOKEN = 5e6


class Parts:
    """Each returns a sentence and what it measured, and fails by raising."""

    def __init__(self, model: Path, is_rehearsal: bool):
        self._model, self._is_rehearsal = model, is_rehearsal

    def doctor(self):
        """Without --json, which prints nothing until an end that may never come."""
        command, lines = [*COMMAND, "doctor", f"--time-limit={DOCTOR_CHECK_SECONDS}"], []
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        passed, failed, skipped = (
            [line.removeprefix(status).strip() for line in lines if line.startswith(status)]
            for status in ("PASS  ", "FAIL  ", "SKIP  ")
        )
        assert not failed, " ".join(failed)
        assert passed and not process.returncode, f"The doctor broke off, with status {process.returncode}."
        left_out = ", ".join(line.partition("  ")[0] for line in skipped)
        return f"{len(passed)} checks passed. Left out: {left_out or 'none'}.", {}

    def model(self):
        from benchmarks.workload import save_model

        with whole_folder(self._model) as scratch:
            save_model(self._work("gpu"), scratch, "cpu" if self._is_rehearsal else "cuda")
        return f"It is in {self._model}.", {}

    def gsm8k(self):
        from benchmarks.soundness import planned_microbatch, require_sound
        from benchmarks.watch import watch
        from benchmarks.workload import prepare_gsm8k
        from tests.support.vllm_cpu import ENGINE_ON_CPU, plugin_environment

        prepare_gsm8k(Path.cwd(), self._model, evaluated=8 if self._is_rehearsal else 256)
        settings, run = [f"steps={STEPS}", "generator.backend=vllm"], RunFolder(Path("run").resolve())
        if self._is_rehearsal:
            (plugin := Path("plugin").resolve()).mkdir()
            os.environ |= plugin_environment(plugin)
            settings += [ENGINE_ON_CPU, "model.dtype=float32", "rollout={prompts: 2, group: 4, max_new_tokens: 8}"]
        microbatch = planned_microbatch(Path.cwd(), settings)
        done = watch([*COMMAND, "run", "recipe.yaml", *settings], on_gpu=not self._is_rehearsal, echo=True)
        assert not done.status, f"The run exited with status {done.status}: {done.output.strip()[-300:]}"
        lines = require_sound(run, STEPS, microbatch)
        measured = {"step_seconds": median(line["time/step"] for line in lines[1:]), "gigabytes": done.peak_gigabytes()}
        measured |= {key: max(line[key] for line in lines) for key in ("logprob_error", "microbatch_tokens")}
        text = "{step_seconds:.2f} s a step, {gigabytes:.1f} GB, logprob_error {logprob_error:.3f}, "
        return (text + "micro-batch {microbatch_tokens}.").format(**measured), measured

    def grpoflow(self, work):
        return _described(self._bench(work).grpoflow("run", saves=False))

    def trl(self, work):
        """At the largest micro-batch that fits. `make benchmark` tries them all."""
        import torch

        bench = self._bench(work)
        room = math.inf if self._is_rehearsal else torch.cuda.get_device_properties(0).total_memory / _TRL_BYTES_A_TOKEN
        smallest, *larger = sorted(bench.work.trl_microbatches)
        likely = [size for size in larger if size * (bench.work.prompt_tokens + bench.work.new_tokens) <= room]
        for size in reversed([smallest, *likely]):
            if (cost := bench.trl(size)).seconds < math.inf:
                return _described(cost, f" Micro-batch {size}.")
        raise AssertionError(f"TRL is out of memory even with a micro-batch of {smallest}.")

    def _work(self, name):
        from benchmarks.workload import QWEN_1_5B, WORK

        if not self._is_rehearsal:
            return WORK[name]
        lengths = {"prompt_tokens": WORK[name].prompt_tokens // 16, "new_tokens": WORK[name].new_tokens // 64}
        return replace(WORK[name], shape=QWEN_1_5B | _TINY, prompts=2, on_gpu=False, trl_microbatches=(8,), **lengths)

    def _bench(self, name):
        from benchmarks.step_time import Bench
        from benchmarks.workload import prepare

        prepare(work := self._work(name), Path.cwd(), self._model)
        return Bench(work, Path.cwd(), _TIMED_STEPS, "bfloat16", echo=True)


def _described(cost, remark=""):
    measured = {"step_seconds": cost.seconds, "gigabytes": cost.gigabytes}
    return f"{cost.seconds:.2f} s a step, {cost.gigabytes:.1f} GB.{remark}", measured


def main(name: str, model: Path) -> None:
    (results, _), began = results_of_the_caller(), time.monotonic()
    *work, part = name.split("/")
    try:
        detail, measured = getattr(Parts(model, results.machine["rehearsal"]), part)(*work)
        results.add(name, PASSED, detail, time.monotonic() - began, **measured)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        print(log_tails(Path.cwd()))  # The working folder is about to go.
        results.add(name, FAILED, " ".join(str(error).split())[-400:] or repr(error), time.monotonic() - began)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
