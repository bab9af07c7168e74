"""Records checksums and log-probabilities with a checkpoint, to verify the published model against later."""

from collections.abc import Sequence

import numpy as np
import torch

from checkpoints.store import Sample, Witness
from checkpoints.tensor_files import checksum
from gpu.trainers.protocol import Trainer
from grpo.algorithm.rollouts import Group
from grpo.planning.plan import Plan

_CHECKSUMS = 8
_LARGEST = 2**27


def witness_of(trainer: Trainer, groups: Sequence[Group], plan: Plan) -> Witness:
    """All ranks call it together, with the same groups."""
    found = trainer.logprobs(groups) if groups else {}
    samples = [
        Sample(prompt_ids=group.prompt_ids.tolist(), ids=completion.ids.tolist(), logprobs=logprobs.tolist())
        for group in groups
        for completion in group.completions
        if (logprobs := found.get(completion)) is not None and np.isfinite(logprobs).all()
    ]
    described = trainer.described
    matrices = sorted(name for name, tensor in described.items() if tensor.ndim == 2 and tensor.numel() <= _LARGEST)
    # No checksums with LoRA: merging the adapter is a matrix product, whose rounding depends on the device.
    chosen = set() if plan.recipe.model.lora else set(matrices[:: 1 + len(matrices) // _CHECKSUMS])
    checksums = {name: checksum(tensor) for name, tensor in trainer.weights(chosen) if name in chosen}
    trainer.discard()
    wide = [name for name, tensor in described.items() if tensor.dtype == torch.float32 and plan.dtype != "float32"]
    return Witness(kept_in_float32=wide, checksums=checksums, samples=samples)
