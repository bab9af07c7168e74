"""Builds the trainer, the generator and the teacher that a plan names.

vLLM and megatron-core are imported only on demand.
"""

from collections.abc import Collection
from pathlib import Path

import torch

from gpu.generators.protocol import Generator
from gpu.generators.torch_generator import TorchGenerator
from gpu.models.megatron.acceptance import generator_split, require_installed
from gpu.models.transformers_model import load_model
from gpu.trainers.fsdp import FsdpTrainer
from gpu.trainers.protocol import Trainer
from gpu.trainers.teacher import Teacher
from gpu.workers.ranks import Ranks, join
from gpu.workers.rendezvous import GroupRank
from grpo.planning.plan import Plan


def new_trainer(folder: Path, plan: Plan, ranks: Ranks) -> Trainer:
    _keep_float32_exact()
    if plan.recipe.trainer.backend == "fsdp":
        return FsdpTrainer(folder, plan, ranks)
    require_installed()
    from gpu.trainers.megatron import MegatronTrainer

    return MegatronTrainer(folder, plan, ranks)


def new_teacher(folder: Path, plan: Plan, ranks: Ranks) -> Teacher:
    _keep_float32_exact()
    return Teacher(folder, plan.teachers_plan, ranks)


def new_generator(
    folder: Path, plan: Plan, trained: Collection[str], place: GroupRank, shared: Trainer | None
) -> Generator:
    """`shared` is the trainer whose weights it is to use."""
    _keep_float32_exact()
    max_batch = plan.recipe.generator.max_batch
    if plan.generator == "torch":
        model = shared.model if isinstance(shared, FsdpTrainer) else load_model(folder, plan)
        return TorchGenerator(model, folder, max_batch)
    ranks = shared.ranks if shared else join(place, plan.device)
    if plan.generator == "vllm":
        from gpu.generators.vllm_generator import VllmGenerator

        return VllmGenerator(folder, plan, trained, ranks)
    require_installed()
    from gpu.generators.megatron_generator import MegatronGenerator
    from gpu.models.megatron.network import Network
    from gpu.trainers.megatron import MegatronTrainer

    own = shared.network if isinstance(shared, MegatronTrainer) else Network(folder, plan, generator_split(plan), ranks)
    return MegatronGenerator(own, ranks, max_batch)


def _keep_float32_exact() -> None:
    """TF32 keeps ten bits of each factor. It is cuDNN's default, and NVIDIA's containers turn it on everywhere."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
