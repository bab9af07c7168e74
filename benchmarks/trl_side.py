"""Times TRL at its fastest settings: python -m benchmarks.trl_side FOLDER STEPS MICROBATCH DTYPE."""

import itertools
import json
import runpy
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from transformers import TrainerCallback

from benchmarks.vllm_defaults import use_our_vllm_defaults
from benchmarks.workload import Work


class Clock(TrainerCallback):
    def __init__(self):
        self.ticks = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.monotonic())

    on_train_begin = on_step_end


def main(work, folder, steps, microbatch, dtype):
    if work.on_gpu:
        use_our_vllm_defaults()
    from trl import GRPOConfig, GRPOTrainer  # Only now, as it imports vLLM's engine.

    noise, clock = runpy.run_path(str(folder / "reward.py"))["noise"], Clock()
    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        num_generations=work.group,
        max_completion_length=work.new_tokens,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=work.prompts * work.group // microbatch,
        learning_rate=1e-6,
        beta=0.0,
        model_init_kwargs={"dtype": torch.float32},
        bf16=dtype == "bfloat16",
        gradient_checkpointing=False,
        use_cpu=not work.on_gpu,
        use_liger_kernel=work.on_gpu,
        use_vllm=work.on_gpu,
        vllm_mode="colocate",
        vllm_gpu_memory_utilization=0.2,
        vllm_max_model_length=work.prompt_tokens + work.new_tokens + 16,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model=str(folder / "model"),
        reward_funcs=lambda completions, **_: list(map(noise, completions)),
        args=settings,
        train_dataset=Dataset.from_list([json.loads(line) for line in (folder / "prompts.jsonl").open()]),
        callbacks=[clock],
    )
    trainer.train()
    result = {
        "seconds": [end - start for start, end in itertools.pairwise(clock.ticks)],
        "length": trainer.state.log_history[-2]["completions/mean_length"],
    }
    (folder / "trl.json").write_text(json.dumps(result))


if __name__ == "__main__":
    prepared = Path(sys.argv[1])
    described = json.loads((prepared / "work.json").read_text())
    main(Work(**described), prepared, int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
