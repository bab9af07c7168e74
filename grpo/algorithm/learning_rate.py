"""The learning rate as a function of the step, so that there is no scheduler state to restore."""

import math

from grpo.config.recipe import Optimizer


def learning_rate(optimizer: Optimizer, step: int, steps: int) -> float:
    """Steps count from 1. Neither the first nor the last is wasted on a rate of zero."""
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    progress = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    height = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * height[optimizer.schedule]
