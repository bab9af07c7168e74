"""Megatron's gradient buffers and distributed optimizer, with the same update as the `fsdp` trainer's."""

from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from checkpoints.rounding import compute_copy
from checkpoints.tensor_files import TensorSource
from gpu.models.megatron.network import Network
from gpu.models.megatron.weights import Shards
from gpu.trainers.adamw import new_adamw, normalise
from gpu.workers.ranks import Ranks
from grpo.config.recipe import Recipe


@dataclass(frozen=True)
class _Shard:
    """The slice of a flattened parameter that this rank updates."""

    span: slice
    master: torch.Tensor
    state: dict[str, torch.Tensor]

    def of(self, kind: str) -> torch.Tensor:
        values = {"master": self.master, "gradient": self.master.grad, **self.state}[kind]
        assert values is not None
        return values.detach()


class ShardedOptimizer:
    def __init__(self, network: Network, recipe: Recipe, ranks: Ranks) -> None:
        self._network, self._settings, self._ranks = network, recipe.optimizer, ranks
        self._freezes_router, config = recipe.trainer.megatron.freeze_router, network.config
        self._rounding = recipe.model.rounding_in_force
        for name, parameter in network.parameters.items():
            # Tensor-parallel ranks each hold whole experts, so these have copies of their own even without EP.
            parameter.allreduce = not network.weights.is_expert(name)
        buffers = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._model = DistributedDataParallel(config, buffers, network.module)
        settings = OptimizerConfig(
            lr=recipe.optimizer.lr, bf16=config.bf16, params_dtype=config.params_dtype, use_distributed_optimizer=True
        )
        self._optimizer = get_megatron_optimizer(settings, [self._model], use_gloo_process_groups=False)
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]
        self._shards: dict[str, _Shard] = {}
        for part in self._parts:
            # Megatron's choice of Adam depends on what is installed, and their states differ. So use torch's.
            groups = [group | {"decays": group["wd_mult"] > 0} for group in part.optimizer.param_groups]
            part.optimizer = new_adamw([(group["params"], group["decays"]) for group in groups], recipe.optimizer)
            for name, parameter in network.parameters.items():
                if parameter in part.model_param_group_index_map:
                    span = part._get_model_param_range_map(parameter)["param"]
                    state = part._get_main_param_and_optimizer_states(parameter)
                    self._shards[name] = _Shard(slice(span.start, span.end), state.pop("param"), state)

    @property
    def updates(self) -> int:
        return max(self._ranks.each(max((int(shard.of("step")) for shard in self._shards.values()), default=0)))

    @updates.setter
    def updates(self, count: int) -> None:
        for shard in self._shards.values():
            shard.of("step").fill_(count)

    def shards(self, kind: str) -> Shards:
        return {name: (shard.span, shard.of(kind)) for name, shard in self._shards.items()}

    def load(self, source: TensorSource, kind: str, prefix: str = "") -> None:
        for name, values in self._network.weights.read(source, self._shards, prefix):
            self._shards[name].of(kind).copy_(values.view(-1)[self._shards[name].span])

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Copies the master weights with `model.rounding`. Megatron's own copy always rounds to nearest."""
        for name, shard in self._shards.items():
            own = self._network.parameters[name].detach().view(-1)[shard.span]
            if own.data_ptr() != shard.master.data_ptr():
                own.copy_(compute_copy(shard.of("master"), own.dtype, self._rounding))
        self._model.start_param_sync(force_sync=True)

    def prepare(self) -> None:
        self._model.restore_grad_buffers()

    def sum_gradients(self) -> None:
        self.prepare()
        finalize_model_grads([self._model])
        self._optimizer.prepare_grads()

    def step(self, lr: float, divisor: float) -> float:
        """Returns the norm of the divided gradient."""
        self.sum_gradients()
        gradients = {}
        for name, shard in self._shards.items():
            if self._freezes_router and name.endswith("router.weight"):
                shard.master.grad = None
            else:
                gradients[name] = shard.of("gradient")
        counted = [gradient for name, gradient in gradients.items() if self._network.weights.is_original(name)]
        norm = normalise(list(gradients.values()), counted, divisor, self._settings, self._ranks)
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = lr
            part.optimizer.step()
        self.copy_to_model()
        self._forget_gradients()
        return norm

    def release_gradients(self) -> None:
        self.prepare()
        self._forget_gradients()
        self._model.offload_grad_buffers()  # Despite its name, it only frees them.

    def _forget_gradients(self) -> None:
        self._optimizer.zero_grad()
        self._model.zero_grad_buffer()
