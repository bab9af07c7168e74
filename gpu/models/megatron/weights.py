"""Between a rank's parameters and whole tensors under the names in the model's files, by the family's rules."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from checkpoints.tensor_files import SafetensorsFolder, TensorSource
from gpu.models.megatron.families import EMBEDDING, OUTPUT, Blueprint, Rule
from gpu.trainers.host_copies import host_copy
from gpu.workers.ranks import Ranks

Tensors = Mapping[str, torch.Tensor]
Index = tuple[torch.Tensor | slice, ...]
# For a parameter's name: something of its shape that has this rank's values and else zeros, or None if it has none.
Contribution = Callable[[str], torch.Tensor | None]


class Weights:
    def __init__(self, blueprint: Blueprint, stored: Tensors, parameters: Tensors, ranks: Ranks) -> None:
        self._parameters, self._ranks, self._rules = parameters, ranks, {r.name: r for r in blueprint.rules()}
        self._part = parallel_state.get_tensor_model_parallel_rank()
        self._parts = parallel_state.get_tensor_model_parallel_world_size()
        self._like = next(iter(parameters.values()))
        self.described = {name: torch.empty_like(t, dtype=self._like.dtype) for name, t in stored.items()}
        self._aliases: dict[str, list[str]] = {}
        self._is_tied = blueprint.config.tie_word_embeddings
        if self._is_tied:  # The files may hold it under either name, or both.
            first, *self._aliases[first] = (
                name for rule in (EMBEDDING, OUTPUT) for name in self._rules[rule].sources if name in stored
            )
            self._rules |= {rule: replace(self._rules[rule], sources=(first,)) for rule in (EMBEDDING, OUTPUT)}
        self._originals = [rule for rule in self._rules.values() if not (self._is_tied and rule.name == OUTPUT)]
        self._holders: dict[str, list[str]] = {}
        for name in parameters:
            for source in self._rules[name].sources:
                self._holders.setdefault(source, []).append(name)
        self._places = cache(self._find_places)

    def is_original(self, name: str) -> bool:
        """False for a copy of what another tensor-parallel rank or stage holds. Data-parallel copies do not count."""
        rule = self._rules[name]
        return not (self._is_tied and name == OUTPUT) and (rule.split != "none" or rule.is_expert or self._part == 0)

    def is_expert(self, name: str) -> bool:
        return self._rules[name].is_expert

    @torch.no_grad()
    def read(self, source: TensorSource, name: str, target: torch.Tensor, prefix: str = "") -> None:
        """Fills something of the parameter's shape."""
        for stored, (ours, theirs) in self._places(name, self._part).items():
            if isinstance(source, SafetensorsFolder):  # It is mapped, so only this rank's pages are read.
                whole = source.read(stored)
            else:
                source.read_into({prefix + stored: (whole := torch.empty(self.described[stored].shape))})
            target[ours] = whole[theirs].to(target)

    @torch.no_grad()
    def take(self, stored: str, whole: torch.Tensor) -> None:
        for name in self._holders.get(stored, ()):
            ours, theirs = self._places(name, self._part)[stored]
            self._parameters[name][ours] = whole[theirs].to(self._like.dtype)

    def own_parts(self) -> dict[str, torch.Tensor]:
        """This rank's part of each stored tensor that is a parameter by itself, and that all ranks have a part of."""
        rules = [rule for rule in self._originals if len(rule.sources) == 1 and not rule.is_expert]
        return {rule.sources[0]: self._parameters[rule.name].detach() for rule in rules}

    def whole(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """All ranks must go through it together. Each piece of a tensor is broadcast by one rank that holds it."""
        owners = self._owners
        for rule in self._originals:
            for stored in self._wanted(rule, only):
                tensor = torch.empty(self.described[stored].shape, dtype=self._like.dtype, device=self._like.device)
                for rank, part in owners[rule.name]:
                    ours, theirs = self._places(rule.name, part)[stored]
                    if rank == self._ranks.rank:
                        piece = self._parameters[rule.name].detach()[ours].to(tensor.dtype).contiguous()
                    else:
                        piece = tensor.new_empty(self.described[stored][theirs].shape)
                    if self._ranks.size > 1 and piece.numel():
                        dist.broadcast(_bytes(piece), rank)
                    tensor[theirs] = piece
                yield from ((name, tensor) for name in (stored, *self._aliases.get(stored, ())))

    @cached_property
    def _owners(self) -> dict[str, list[tuple[int, int]]]:
        """For each parameter, the ranks of the first replica that hold it, each with its tensor-parallel rank."""
        is_first = {
            False: parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0,
            True: parallel_state.get_expert_data_parallel_rank() == 0,
        }
        own = [name for name in self._parameters if self.is_original(name) and is_first[self.is_expert(name)]]
        owners: dict[str, list[tuple[int, int]]] = {}
        for rank, (part, names) in enumerate(self._ranks.each((self._part, own))):
            for name in names:
                owners.setdefault(name, []).append((rank, part))
        return owners

    def _wanted(self, rule: Rule, only: Collection[str] | None) -> list[str]:
        return [s for s in rule.sources if only is None or any(n in only for n in (s, *self._aliases.get(s, ())))]

    def share_on_host(self, own: Contribution, prefix: str = "") -> dict[str, torch.Tensor]:
        """Copies in fp32 of the whole tensors that fall to this rank."""
        share: dict[str, torch.Tensor] = {}
        loads, tensors = [0] * self._ranks.size, self._scattered(own)
        while True:
            # A tensor for each rank, and only then the copies, so that no rank waits for another's copy.
            kept: dict[str, torch.Tensor] = {}
            count = 0
            for stored, tensor in islice(tensors, self._ranks.size):
                writer, count = loads.index(min(loads)), count + 1
                loads[writer] += tensor.numel()
                if self._ranks.size > 1:
                    dist.reduce(_bytes(tensor), writer)
                if writer == self._ranks.rank:
                    kept |= dict.fromkeys((stored, *self._aliases.get(stored, ())), tensor)
            if not count:
                return share
            share |= {prefix + name: host_copy(tensor) for name, tensor in kept.items()}

    def _scattered(self, own: Contribution) -> Iterator[tuple[str, torch.Tensor]]:
        """Each stored tensor with this rank's values in place. Every value is on one rank, so a sum completes it."""
        for rule in self._originals:
            values = own(rule.name) if rule.name in self._parameters and self.is_original(rule.name) else None
            for stored in rule.sources:
                tensor = torch.zeros(self.described[stored].shape, device=self._like.device)
                if values is not None:
                    ours, theirs = self._places(rule.name, self._part)[stored]
                    tensor[theirs] = values[ours]
                yield stored, tensor

    def _find_places(self, name: str, part: int) -> dict[str, tuple[Index, Index]]:
        """For each source: where a tensor-parallel rank's values stand in its parameter, and where in the source."""
        rule: Rule = self._rules[name]
        part, parts = (0, 1) if rule.split == "none" else (part, self._parts)
        places: dict[str, tuple[Index, Index]] = {}
        if rule.split == "columns":
            width = self.described[rule.sources[0]].shape[1] // parts
            return {rule.sources[0]: ((slice(None),), (slice(None), slice(part * width, (part + 1) * width)))}
        rows = torch.cat([section.chunk(parts)[part] for section in rule.sections]) if rule.sections else None
        start = 0
        for stored in rule.sources:
            count = len(self.described[stored])
            if rows is None:
                own = count // parts
                places[stored] = (slice(start // parts, start // parts + own),), (slice(part * own, (part + 1) * own),)
            else:
                at = ((rows >= start) & (rows < start + count)).nonzero()[:, 0]
                places[stored] = (at,), (rows[at] - start,)
            start += count
        return places


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Summed as bytes, values keep every bit. As numbers, -0.0 would not."""
    return tensor.view(torch.uint8)
