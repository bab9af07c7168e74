"""Asks the libraries about hardware, model, prompts and rewards. `gpu.preflight` runs it in a subprocess."""

import importlib.util
import os
import pickle
import sys
from pathlib import Path

import psutil
import torch

from checkpoints.inputs import Inputs, Survey
from checkpoints.safetensors_index import INDEX, SINGLE_FILE
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from gpu.models import describe
from grpo.errors import BadInput, Damaged, LastingFault
from grpo.plan import Architecture, Gpu, Hardware, make_plan, prompt_limit
from grpo.prompt_lengths import measure_prompts
from grpo.rewards.scoring import Scorer
from grpo.tokenizer import Tokenizer


def survey(inputs: Inputs) -> Survey:
    recipe, folder = inputs.recipe, inputs.model.folder
    architecture = read_architecture(folder)
    try:
        tokenizer = Tokenizer(folder)
    except Exception as error:  # transformers has no one class for files that it cannot use.
        raise BadInput(f"`model.name`: the tokenizer of {inputs.model.name} cannot be loaded: {error}") from None
    limit, scorer = prompt_limit(recipe, architecture), Scorer(inputs.rewards)
    too_long, longest = {}, 0
    for split, data in (("train", inputs.train), ("eval", inputs.eval)):
        problems = data.problems if data else []
        scorer.check(problems)
        too_long[split], longest_here = measure_prompts(problems, tokenizer, limit)
        longest = max(longest, longest_here)
        if problems and len(too_long[split]) == len(problems):
            raise BadInput(f"`data.{split}`: every prompt is longer than the {limit} tokens that there is room for.")
    first = inputs.train.problems[0]
    if not len(tokenizer.encode(first)):
        raise BadInput(f"`model.name`: {inputs.model.name} has no tokenizer files.")
    plan = make_plan(recipe, find_hardware(), architecture, longest)
    if plan.generator == "vllm":
        from gpu.generators.vllm_settings import require_accepted

        require_accepted(folder, plan)
    return Survey(plan, too_long, tokenizer.render(first))


def read_architecture(folder: Path) -> Architecture:
    try:
        model = empty_model(folder)
    except Exception as error:  # As above.
        cause = str(error).partition("\n")[0]
        raise BadInput(f"`model.name`: transformers cannot build it as a causal language model: {cause}") from None
    if not any((folder / file).exists() for file in (SINGLE_FILE, INDEX)):  # `check` does not download them.
        return describe(model, stored_as_float32=False)
    try:
        stored = SafetensorsFolder(folder).described
        TensorNames(model, stored)
    except Damaged as damage:
        raise BadInput(f"`model.name`: {folder} would not load: {damage}") from None
    return describe(model, max(stored.values(), key=torch.numel).dtype == torch.float32)


def find_hardware() -> Hardware:
    gpu = None
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        gpu = Gpu(torch.cuda.get_device_name(), total, free)
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return Hardware(_cores(), gpu, has_bfloat16, has_vllm=importlib.util.find_spec("vllm") is not None)


def _cores() -> int:
    """A container's quota counts too: more threads than that would only wait for each other."""
    cores = len(psutil.Process().cpu_affinity())
    quota_file = Path("/sys/fs/cgroup/cpu.max")
    quota, period = quota_file.read_text().split() if quota_file.exists() else ("max", "1")
    return cores if quota == "max" else max(min(cores, int(quota) // int(period)), 1)


if __name__ == "__main__":
    request, answer = Path(sys.argv[1]), Path(sys.argv[2])
    result: Survey | LastingFault
    try:
        result = survey(pickle.loads(request.read_bytes()))
    except LastingFault as fault:
        result = fault
    answer.write_bytes(pickle.dumps(result))
    os._exit(0)  # The user's reward file may have started threads that never end.
