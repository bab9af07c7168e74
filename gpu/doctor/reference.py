"""The gradient by plain transformers: one sequence at a time, with eager attention, in fp32 on the CPU."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames
from grpo.algorithm.rollouts import Group


def plain_gradient(folder: Path, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
    """The gradient of `tiny_recipe`'s loss, by tensor name in the model's files."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
    for group in groups:
        rewards = np.array(group.rewards())
        for completion, advantage in zip(group.completions, rewards - rewards.mean(), strict=True):
            ids, start = torch.tensor([*group.prompt_ids, *completion.ids]).long(), len(group.prompt_ids)
            logits = model(input_ids=ids[None], use_cache=False).logits[0, start - 1 : -1]
            surprise = torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")
            (surprise * float(advantage) / tokens).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return dict(TensorNames(model, SafetensorsFolder(folder).described).to_stored(gradients))
