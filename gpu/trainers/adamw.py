"""AdamW and gradient clipping, shared by all backends."""

import math
from collections.abc import Sequence

import torch

from gpu.workers.ranks import Ranks
from grpo.config.recipe import Optimizer
from grpo.errors import UnsoundStep

MOMENTS = ("exp_avg", "exp_avg_sq")


def new_adamw(groups: Sequence[tuple[list[torch.Tensor], bool]], settings: Optimizer) -> torch.optim.AdamW:
    """Each group is master weights, and whether they decay."""
    adamw = torch.optim.AdamW(
        [{"params": masters, "weight_decay": settings.weight_decay * decays} for masters, decays in groups],
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        fused=True,
    )
    # Allocate the state now, before the generator sizes its memory, and so that a checkpoint can load into it.
    for master in (master for masters, _ in groups for master in masters):
        moments = {moment: torch.zeros_like(master) for moment in MOMENTS}
        adamw.state[master] = {"step": torch.zeros((), device=master.device), **moments}
    return adamw


def normalise(
    gradients: list[torch.Tensor], counted: list[torch.Tensor], divisor: float, settings: Optimizer, ranks: Ranks
) -> float:
    """Divides and clips in place. Returns the norm before clipping, over `counted`, which leaves out replicas."""
    own = torch.nn.utils.get_total_norm([gradient for gradient in counted if gradient.numel()])
    norm = float(ranks.total(own.cpu().double().square()).sqrt()) / divisor
    if not math.isfinite(norm):
        raise UnsoundStep("The gradient is not finite, so the weights were left as they were. Lower `optimizer.lr`.")
    limit = settings.max_grad_norm
    if gradients:
        torch._foreach_mul_(gradients, (limit / norm if limit and norm > limit else 1.0) / divisor)
    return norm
