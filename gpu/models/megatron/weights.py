"""Converts between a rank's Megatron parameters and the unsharded tensors of the model's files."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from checkpoints.tensor_files import SafetensorsFolder, TensorSource
from gpu.models.megatron.families import EMBEDDING, OUTPUT, Blueprint, Rule
from gpu.trainers.host_copies import host_copy
from gpu.workers.ranks import Ranks

Tensors = Mapping[str, torch.Tensor]
Index = tuple[torch.Tensor | slice | int, ...]
# By parameter: the slice of the flattened parameter that this rank's optimizer holds, and its values.
Shards = Mapping[str, tuple[slice, torch.Tensor]]


class _Piece(NamedTuple):
    """One rank's shard of a parameter."""

    rank: int
    part: int
    """Its tensor-parallel rank."""
    shape: torch.Size
    span: slice

    @property
    def length(self) -> int:
        return int(self.span.stop - self.span.start)


class Weights:
    def __init__(self, blueprint: Blueprint, stored: Tensors, parameters: Tensors, ranks: Ranks) -> None:
        self._parameters, self._ranks, self._rules = parameters, ranks, {r.name: r for r in blueprint.rules()}
        self._part = parallel_state.get_tensor_model_parallel_rank()
        self._parts = parallel_state.get_tensor_model_parallel_world_size()
        self._like = next(iter(parameters.values()))
        self.described = {name: torch.empty_like(t, dtype=self._like.dtype) for name, t in stored.items()}
        self._aliases: dict[str, list[str]] = {}
        self._is_tied = blueprint.is_tied
        if self._is_tied:  # The files may hold it under either name, or both.
            first, *self._aliases[first] = (
                name for rule in (EMBEDDING, OUTPUT) for name in self._rules[rule].sources if name in stored
            )
            self._rules |= {rule: replace(self._rules[rule], sources=(first,)) for rule in (EMBEDDING, OUTPUT)}
        self._originals = [rule for rule in self._rules.values() if not (self._is_tied and rule.name == OUTPUT)]
        units: dict[tuple[str, ...], list[Rule]] = {}
        for rule in self._originals:
            units.setdefault(rule.sources, []).append(rule)
        self._units = list(units.values())
        """The rules that share their sources: one, or one for each expert."""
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

    def read(self, source: TensorSource, names: Iterable[str], prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's part of each of those parameters, in fp32 on the host."""

        @lru_cache(maxsize=2)  # Stacked experts take turns between their two tensors.
        def whole(stored: str) -> torch.Tensor:
            if isinstance(source, SafetensorsFolder):  # It is mapped, so only this rank's pages are read.
                return source.read(stored)
            source.read_into({prefix + stored: (tensor := torch.empty(self.described[stored].shape))})
            return tensor

        for name in names:
            values = torch.empty(self._parameters[name].shape)
            for stored, (ours, theirs) in self._places(name, self._part).items():
                values[ours] = whole(stored)[theirs].float()
            yield name, values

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
        for unit in self._units:
            for stored in self._wanted(unit[0], only):
                tensor = torch.empty(self.described[stored].shape, dtype=self._like.dtype, device=self._like.device)
                for own, (rank, part) in ((rule.name, owner) for rule in unit for owner in owners[rule.name]):
                    ours, theirs = self._places(own, part)[stored]
                    if rank == self._ranks.rank:
                        piece = self._parameters[own].detach()[ours].to(tensor.dtype).contiguous()
                    else:
                        piece = tensor.new_empty(self.described[stored][theirs].shape)
                    if self._ranks.size > 1 and piece.numel():
                        dist.broadcast(piece, rank)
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

    def share_on_host(self, own: Shards, prefix: str = "") -> dict[str, torch.Tensor]:
        """This rank's share of the unsharded tensors, in fp32 on the host. Each value crosses the network once."""
        size, share = self._ranks.size, dict[str, torch.Tensor]()
        pieces, loads = self._pieces(own), [0] * size
        trained = [unit for unit in self._units if unit[0].name in pieces]
        for start in range(0, len(trained), size):
            dealt: list[list[list[Rule]]] = [[] for _ in range(size)]
            for unit in trained[start : start + size]:
                dealt[writer := loads.index(min(loads))].append(unit)
                loads[writer] += sum(piece.length for rule in unit for piece in pieces[rule.name])
            received = self._exchange([[rule for unit in units for rule in unit] for units in dealt], pieces, own)
            for unit in dealt[self._ranks.rank]:
                for stored, tensor in self._assembled(unit, pieces, received):
                    share |= {prefix + name: host_copy(tensor) for name in (stored, *self._aliases.get(stored, ()))}
        return share

    def _pieces(self, own: Shards) -> dict[str, list[_Piece]]:
        held = {}
        for name in filter(self.is_original, own):
            # An expert is not split, but its shards can lie on several tensor-parallel ranks.
            part = 0 if self._rules[name].split == "none" else self._part
            held[name] = _Piece(self._ranks.rank, part, self._parameters[name].shape, own[name][0])
        pieces: dict[str, list[_Piece]] = {}
        for theirs in self._ranks.each(held):
            for name, piece in theirs.items():
                pieces.setdefault(name, []).append(piece)
        return pieces

    def _exchange(
        self, dealt: Sequence[Sequence[Rule]], pieces: Mapping[str, list[_Piece]], own: Shards
    ) -> dict[tuple[str, int], torch.Tensor]:
        """Sends each rank the shards of the rules that it was dealt. Returns them by parameter and sender."""
        rank, size = self._ranks.rank, self._ranks.size
        mine = [[own[r.name][1] for r in rules for piece in pieces[r.name] if piece.rank == rank] for rules in dealt]
        due = sorted(((r.name, piece) for r in dealt[rank] for piece in pieces[r.name]), key=lambda one: one[1].rank)
        arrived = sent = torch.cat([self._like.new_empty(0, dtype=torch.float32), *(t for ts in mine for t in ts)])
        if size > 1:
            from_each = [sum(piece.length for _, piece in due if piece.rank == sender) for sender in range(size)]
            arrived = sent.new_empty(sum(from_each))
            dist.all_to_all_single(arrived, sent, from_each, [sum(map(len, shards)) for shards in mine])
        shards = arrived.split([piece.length for _, piece in due]) if due else ()
        return {(name, piece.rank): shard for (name, piece), shard in zip(due, shards, strict=True)}

    def _assembled(
        self, unit: Sequence[Rule], pieces: Mapping[str, list[_Piece]], received: Mapping[tuple[str, int], torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        parameters = {}
        for name, part in {(rule.name, piece.part) for rule in unit for piece in pieces[rule.name]}:
            own = sorted((piece for piece in pieces[name] if piece.part == part), key=lambda piece: piece.span.start)
            parameters[name, part] = torch.cat([received[name, piece.rank] for piece in own]).view(own[0].shape)
        for stored in unit[0].sources:
            tensor = torch.empty(self.described[stored].shape, device=self._like.device)
            for (name, part), values in parameters.items():
                ours, theirs = self._places(name, part)[stored]
                tensor[theirs] = values[ours]
            yield stored, tensor

    def _find_places(self, name: str, part: int) -> dict[str, tuple[Index, Index]]:
        """For each source: where a tensor-parallel rank's values stand in its parameter, and where in the source."""
        rule: Rule = self._rules[name]
        part, parts = (0, 1) if rule.split == "none" else (part, self._parts)
        places: dict[str, tuple[Index, Index]] = {}
        if rule.stacked_at is not None:
            return {rule.sources[0]: ((slice(None),), (rule.stacked_at,))}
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
