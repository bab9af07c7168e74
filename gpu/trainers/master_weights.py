"""AdamW on fp32 copies of the parameters. In bfloat16, a step of 1e-6 would round to nothing."""

from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from checkpoints.rounding import compute_copy
from gpu.trainers.adamw import new_adamw, normalise
from gpu.trainers.host_copies import copy_across, host_copy
from gpu.workers.ranks import Ranks
from grpo.config.recipe import Recipe


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class MasterWeights:
    def __init__(self, trained: Mapping[str, torch.Tensor], recipe: Recipe, offload: bool, ranks: Ranks) -> None:
        self._settings, self._ranks, self._offload = recipe.optimizer, ranks, offload
        self._parameters, self._rounding = trained, recipe.model.rounding_in_force
        # An fp32 parameter that stays on its device is its own master.
        self.masters = {
            name: host_copy(local(parameter), torch.float32)
            if offload and parameter.is_cuda
            else local(parameter).float()
            for name, parameter in self._parameters.items()
        }
        self._gradients: dict[torch.Tensor, torch.Tensor] = {}
        for parameter in self._parameters.values():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._collect)
        decays = {name: p.ndim > 1 and p.requires_grad for name, p in self._parameters.items()}
        groups = [([m for name, m in self.masters.items() if decays[name] == kind], kind) for kind in (True, False)]
        self._adamw = new_adamw(groups, recipe.optimizer)

    def moment(self, kind: str) -> dict[str, torch.Tensor]:
        return {name: self._adamw.state[master][kind] for name, master in self.masters.items()}

    @property
    def updates(self) -> int:
        return int(next(iter(self.moment("step").values())))

    @updates.setter
    def updates(self, count: int) -> None:
        for step in self.moment("step").values():
            step.fill_(count)

    def gradients(self) -> dict[str, torch.Tensor]:
        """The accumulated gradients. An unused parameter gets zeros, so that AdamW's momentum still moves it."""
        for parameter in self._parameters.values():
            if parameter not in self._gradients:
                self._gradients[parameter] = torch.zeros_like(local(parameter), dtype=torch.float32)
        return {name: self._gradients[parameter] for name, parameter in self._parameters.items()}

    def step(self, lr: float, divisor: float) -> float:
        """Returns the norm of the divided gradient."""
        gradients = self.gradients()
        norm = normalise(list(gradients.values()), list(gradients.values()), divisor, self._settings, self._ranks)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        # The host takes one gradient at a time, and so needs room only for the largest.
        room = torch.empty(max(map(torch.numel, gradients.values())) * self._offload)
        for names in [[name] for name in self.masters] if self._offload else [list(self.masters)]:
            for name in names:
                gradient = gradients[name]
                if gradient.device != self.masters[name].device:
                    gradient = copy_across(room[: gradient.numel()].view(gradient.shape), gradient)
                self.masters[name].grad = gradient
            self._adamw.step()
            self._adamw.zero_grad()
        self.forget_gradients()
        self.copy_to_model()
        return norm

    def forget_gradients(self) -> None:
        self._gradients.clear()
        for tensor in (*self.masters.values(), *self._parameters.values()):
            tensor.grad = None

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for name, parameter in self._parameters.items():
            if local(parameter).data_ptr() != self.masters[name].data_ptr():
                copy_across(local(parameter), compute_copy(self.masters[name], parameter.dtype, self._rounding))

    def _collect(self, parameter: torch.Tensor) -> None:
        """Sums in fp32, and frees each bfloat16 gradient as soon as it is there."""
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        if parameter in self._gradients:
            self._gradients[parameter].add_(local(gradient))
        else:
            self._gradients[parameter] = local(gradient).float()
