"""A transformers model spread over the trainers by FSDP2. With one trainer, it is just the model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from checkpoints.rounding import compute_copy
from checkpoints.tensor_files import SafetensorsFolder, TensorsInMemory, TensorSource
from checkpoints.tensor_names import TensorNames, tower_parameters
from gpu.models.cpu_linear import use_cpu_kernels
from gpu.models.transformers_model import decoder_layers, frozen_parameters, hollow_model, load_model
from gpu.trainers.host_copies import copy_across, host_copy
from gpu.trainers.lora import Adapter
from gpu.trainers.master_weights import local
from gpu.workers.ranks import Ranks
from grpo.planning.plan import Plan

Tensors = Mapping[str, torch.Tensor]


class _Root(torch.nn.Module):
    """The FSDP root: embeddings, last norm, output layer and vision tower. They stay unsharded until `end_pass`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute()


class ShardedModel:
    """Its methods take and give a rank's own rows of each parameter, or of anything that is shaped like them.

    All ranks must call them together. None holds more of the whole than one tensor, or one layer's experts.
    """

    def __init__(self, folder: Path, plan: Plan, ranks: Ranks) -> None:
        self._ranks, self._device, files = ranks, torch.device(plan.device), SafetensorsFolder(folder)
        self.model = load_model(folder, plan) if ranks.size == 1 else hollow_model(folder, plan)
        self.names, self._files, self._plan = TensorNames(self.model, files.described), files, plan
        idle = tower_parameters(self.model) if plan.architecture.trains_on_text_alone else set()
        self._own_units = [unit for unit in self.names.units if self.model.get_parameter(unit[0]) not in idle]
        settings = plan.recipe.model
        self.adapter = Adapter(self.model, settings.lora) if settings.lora else None
        self._shapes = {name: torch.empty_like(p, device="meta") for name, p in self._parameters().items()}
        self.described = dict(self.names.to_stored({n: self._shapes[n] for unit in self._own_units for n in unit}))
        self._trained = self.adapter.shapes.keys() if self.adapter else self._all_but_the_frozen()
        if self.adapter:
            self.names.add(self.adapter.shapes)
            if plan.device == "cpu":
                use_cpu_kernels(self.model, plan.hardware.has_bfloat16)
        # Largest first, so that a round-robin assignment balances the ranks.
        self._units = sorted(self.names.units, key=lambda unit: -sum(self._shapes[name].numel() for name in unit))
        self._root = _Root(self.model)
        if ranks.size > 1:
            self._shard()
            self.load(files, {name: local(p) for name, p in self._parameters().items() if not self._is_added(name)})
        if plan.narrows_files:
            self._load_without_bias()
        if self.adapter:
            self.load_first_values({name: local(parameter) for name, parameter in self.trained().items()})

    def trained(self) -> dict[str, torch.Tensor]:
        return {name: parameter for name, parameter in self._parameters().items() if name in self._trained}

    def load_first_values(self, trained: Tensors) -> None:
        seed = self._plan.recipe.seed
        self.load(TensorsInMemory(self.adapter.first_values(seed)) if self.adapter else self._files, trained)

    def weights(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """The model's own tensors, whole, with the adapter merged into them."""
        parameters, adapter = self._parameters(), self.adapter

        def merged(name: str) -> torch.Tensor:
            factors = adapter.factors_of(name) if adapter else ()
            weight, *rest = (self._gathered(part, local(parameters[part])) for part in (name, *factors))
            return adapter.merged(name, weight, *rest) if adapter and rest else weight

        for unit in self._own_units:
            if only is None or any(n in only for n, _ in self.names.to_stored({n: self._shapes[n] for n in unit})):
                yield from self.names.to_stored({name: merged(name) for name in unit})

    def run(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        result: torch.Tensor = self._root(compute)
        return result

    def end_pass(self) -> None:
        if isinstance(self._root, FSDPModule):
            self._root.reshard()

    def share_on_host(self, tensors: Tensors, prefix: str = "", *, copy: bool) -> dict[str, torch.Tensor]:
        """Gathers this rank's share of the tensors, unsharded and in host memory, for a checkpoint."""
        share: dict[str, torch.Tensor] = {}
        units, size = self._units_in(tensors), self._ranks.size
        for start in range(0, len(units), size):
            stored = self.names.to_stored(self._one_for_each_rank(units[start : start + size], tensors))
            share |= {prefix + name: host_copy(t) if copy or t.is_cuda else t.contiguous() for name, t in stored}
        return share

    @torch.no_grad()
    def load(self, source: TensorSource, tensors: Tensors, prefix: str = "") -> None:
        """One rank reads each tensor and broadcasts it, so the model is read from storage only once."""
        rank, size = self._ranks.rank, self._ranks.size
        if size == 1:
            self.names.load(source, tensors, prefix)
            return
        units = self._units_in(tensors)
        for start in range(0, len(units), size):
            turn = units[start : start + size]
            read = {name: self._empty(name, tensors[name], "cpu") for unit in turn[rank : rank + 1] for name in unit}
            if read:
                self.names.load(source, read, prefix)
            for reader, unit in enumerate(turn):
                for name in unit:
                    whole = (
                        read.pop(name).to(self._device)
                        if reader == rank
                        else self._empty(name, tensors[name], self._device)
                    )
                    dist.broadcast(whole, reader)
                    rows = -(-len(whole) // size)
                    tensors[name].copy_(whole[rank * rows : (rank + 1) * rows])

    def _load_without_bias(self) -> None:
        parameters = {name: local(parameter) for name, parameter in self._parameters().items()}
        for unit in self._own_units:
            exact = {name: torch.empty_like(parameters[name], dtype=torch.float32) for name in unit}
            self.load(self._files, exact)
            for name, values in exact.items():
                parameters[name].copy_(compute_copy(values, parameters[name].dtype, "unbiased"))

    def _parameters(self) -> dict[str, torch.Tensor]:
        renamed = self.adapter.renamed if self.adapter else {}
        return {renamed.get(name, name): parameter for name, parameter in self.model.named_parameters()}

    def _is_added(self, name: str) -> bool:
        return self.adapter is not None and name in self.adapter.shapes

    def _all_but_the_frozen(self) -> Collection[str]:
        plan = self._plan
        frozen = frozen_parameters(self.model, plan.architecture, freeze_vision=plan.recipe.model.freeze_vision)
        for parameter in frozen:
            parameter.requires_grad_(False)
        return {name for name, parameter in self._parameters().items() if parameter not in frozen}

    def _units_in(self, tensors: Tensors) -> list[list[str]]:
        return [unit for unit in self._units if unit[0] in tensors]

    def _empty(self, name: str, like: torch.Tensor, device: str | torch.device) -> torch.Tensor:
        return torch.empty(self._shapes[name].shape, dtype=like.dtype, device=device)

    def _gathered(self, name: str, own: torch.Tensor) -> torch.Tensor:
        if self._ranks.size == 1:
            return own
        length, *rest = self._shapes[name].shape
        padded = torch.zeros((-(-length // self._ranks.size), *rest), dtype=own.dtype, device=self._device)
        copy_across(padded[: len(own)], own)
        whole = padded.new_empty((len(padded) * self._ranks.size, *rest))
        dist.all_gather_into_tensor(whole, padded)
        return whole[:length]

    def _one_for_each_rank(self, units: list[list[str]], tensors: Tensors) -> dict[str, torch.Tensor]:
        """Gathers the first unit on the first rank, the second on the second, and so on, all in one exchange."""
        rank, size = self._ranks.rank, self._ranks.size
        if size == 1:
            return {name: tensors[name] for name in units[0]}
        shapes = {name: self._shapes[name].shape for unit in units for name in unit}
        padded = {name: -(-shape[0] // size) * shape[1:].numel() for name, shape in shapes.items()}
        lengths = [sum(padded[name] for name in unit) for unit in units] + [0] * (size - len(units))
        sent = torch.zeros(sum(lengths), dtype=tensors[units[0][0]].dtype, device=self._device)
        for name, place in zip(padded, sent.split([*padded.values()]), strict=True):
            copy_across(place[: tensors[name].numel()].view(tensors[name].shape), tensors[name])
        received = sent.new_empty((size, lengths[rank]))
        dist.all_to_all_single(received.view(-1), sent, [lengths[rank]] * size, lengths)
        own = units[rank] if rank < len(units) else []
        pieces = received.split([padded[name] for name in own], 1) if own else ()
        return {
            name: piece.flatten()[: shapes[name].numel()].view(shapes[name])
            for name, piece in zip(own, pieces, strict=True)
        }

    def _shard(self) -> None:
        mesh, policy = (
            init_device_mesh(self._device.type, (self._ranks.size,)),
            MixedPrecisionPolicy(reduce_dtype=torch.float32),
        )
        buffers = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        for module in (*_in_another_type(self.model, self.model.dtype), *decoder_layers(self.model), self._root):
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=module is not self._root)
            # The loss is a sum, which is divided once, at the update.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._root.to_empty(device=self._device)
        for name, buffer in self.model.named_buffers():
            buffer.copy_(buffers[name])


def _in_another_type(module: torch.nn.Module, usual: torch.dtype) -> Iterator[torch.nn.Module]:
    """Submodules in another dtype, such as an fp32 router. FSDP2 needs a single dtype in each group."""
    for child in module.children():
        types = {parameter.dtype for parameter in child.parameters()}
        if types and usual not in types:
            yield child
        elif len(types) > 1:
            yield from _in_another_type(child, usual)
