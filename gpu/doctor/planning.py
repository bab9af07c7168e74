"""Makes the doctor's plan, in a child process. Unlike the probe, it leaves vLLM and Triton to their own checks."""

from dataclasses import replace
from pathlib import Path

from gpu.doctor.tiny_recipe import PROMPT_TOKENS, with_workers
from gpu.machine.driver import require_usable_cards
from gpu.machine.fault import MachineFault
from gpu.machine.hardware import find_hardware
from gpu.preflight.model_survey import read_architecture
from grpo.config.recipe import Recipe
from grpo.errors import BadInput
from grpo.planning.plan import Gpu, Plan, make_plan

_AMPLE_GPU = Gpu("ample GPU", 2**40, 2**40)
_AMPLE_COUNT = 2**17


def plan_doctor(recipe: Recipe, whole_machine: bool) -> Plan:
    """Raises `MachineFault` if this machine cannot run the recipe, and any other `BadInput` if none could."""
    if recipe.cluster.is_local and recipe.cluster.device != "cpu":
        require_usable_cards()
    hardware, architecture = find_hardware(), read_architecture(Path(recipe.model.name))
    if whole_machine:
        gpus = len(hardware.gpu_ids) if hardware.gpu and recipe.cluster.device != "cpu" else 0
        # On a CPU, use two trainers. With one, there would be no collectives and no weight transfer to test.
        recipe = with_workers(recipe, gpus, None) if gpus else with_workers(recipe, 2, 1)
    try:
        return make_plan(recipe, hardware, architecture, PROMPT_TOKENS)
    except BadInput as refusal:
        ample = replace(hardware, gpu=_AMPLE_GPU, has_vllm=True, gpu_ids=("0",) * _AMPLE_COUNT)
        make_plan(recipe, ample, architecture, PROMPT_TOKENS)
        raise MachineFault(str(refusal)) from None
