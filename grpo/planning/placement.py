"""Which GPU each rank gets: a pure function of the nodes and of what the run needs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from grpo.errors import some_of


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    slots: int
    """Free GPUs, or room for workers on a CPU."""
    domain: str | None = None
    rank: str = ""
    """A sort key that keeps nodes together if they are close in the network."""


class Slot(NamedTuple):
    node: Node
    gpu: int
    """An index into the GPUs that the run holds on the node."""


@dataclass(frozen=True)
class Need:
    slots: int
    group: int = 1
    """The size of a model-parallel group: consecutive ranks that communicate at every layer."""


@dataclass(frozen=True)
class Request:
    trainer: Need
    generator: Need
    colocated: bool
    slots_per_node: int | None = None
    segment_size: int | None = None
    teacher: int = 0
    """The slots that a teacher needs for itself."""

    @property
    def needs(self) -> tuple[Need, Need]:
        """The slots that each role needs for itself. A colocated generator uses the trainer's first slots."""
        return self.trainer, Need(0) if self.colocated else self.generator

    @property
    def parts(self) -> tuple[Need, Need]:
        """The two parts to place: trainer and generator or, if colocated, the slots that suit both and the rest."""
        if not self.colocated:
            return self.needs
        slots, both = self.trainer.slots, math.lcm(self.trainer.group, self.generator.group)
        shared = slots - slots % math.lcm(both, self.segment_slots)
        return Need(shared, both), Need(slots - shared, self.trainer.group)

    @property
    def slots(self) -> int:
        return sum(need.slots for need in self.needs) + self.teacher

    @property
    def segment_slots(self) -> int:
        return self.segment_size * self.slots_per_node if self.segment_size and self.slots_per_node else 1


@dataclass(frozen=True)
class Placement:
    trainer: list[Slot]
    generator: list[Slot]
    warnings: list[str]
    teacher: list[Slot]
    """Its own, if it has any."""


class Shortage(Exception):
    """Says what is missing."""


def place(nodes: Sequence[Node], request: Request) -> Placement:
    cells, warnings = _cells(nodes, request), []
    if request.segment_size and not any(node.domain for node in nodes):
        warnings.append(
            "No node has an NVLink domain, so `cluster.segment_size` only follows the order in the network."
        )
    unit, sizes = request.segment_slots, [len(cell) for cell in cells]
    whole = [math.lcm(need.group, unit) for need in request.parts]
    # If not all groups fit within NVLink domains, try to keep those of one role within them.
    for pieces in dict.fromkeys([(whole[0], whole[1]), (whole[0], unit), (unit, whole[1]), (unit, unit)]):
        if shares := _shares(sizes, [need.slots for need in request.parts], pieces):
            break
    else:
        raise Shortage(_what_is_missing(nodes, sum(size - size % unit for size in sizes), request))
    trainer = _in_order([cell[:first] for cell, (first, _) in zip(cells, shares, strict=True)])
    apart = _in_order([cell[first : first + second] for cell, (first, second) in zip(cells, shares, strict=True)])
    trainer += apart if request.colocated else []
    generator = trainer[: request.generator.slots] if request.colocated else apart
    for role, slots, need in (("trainer", trainer, request.trainer), ("generator", generator, request.generator)):
        groups = [slots[at : at + need.group] for at in range(0, len(slots), need.group)]
        if split := sum(len({_cell_of(slot.node) for slot in group}) > 1 for group in groups):
            warnings.append(
                f"{split} of the {role}'s {len(groups)} model-parallel group(s) of {need.group} span several NVLink "
                "domains, which is slow. These nodes allow no better placement."
            )
    spare = sorted(
        (
            cell[first + second : len(cell) - len(cell) % unit]
            for cell, (first, second) in zip(cells, shares, strict=True)
        ),
        key=len,
        reverse=True,
    )
    if len(teacher := [*itertools.chain(*spare)][: request.teacher]) < request.teacher:
        raise Shortage(_what_is_missing(nodes, sum(size - size % unit for size in sizes), request))
    return Placement(trainer, generator, warnings, teacher)


def nodes_needed(request: Request) -> int:
    """Each role's groups stay within nodes where they fit in one, since the nodes' domains are not known yet."""
    assert request.slots_per_node
    for count in itertools.count(-(-request.slots // request.slots_per_node)):
        groups = [need.group if need.group <= request.slots_per_node else 1 for need in request.parts]
        if _shares([request.slots_per_node] * count, [need.slots for need in request.parts], (groups[0], groups[1])):
            return count
    raise AssertionError


def _cell_of(node: Node) -> tuple[bool, str]:
    """The node's NVLink domain. A node without one counts as a domain of its own."""
    return node.domain is None, node.domain or node.id


def _cells(nodes: Sequence[Node], request: Request) -> list[list[Slot]]:
    """The slots of each domain, the largest first, so that a role spans as few as it can."""
    cap, has_domains = request.slots_per_node, any(node.domain for node in nodes)
    cells: dict[object, list[Slot]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (node.rank, node.name, node.id)):
        if request.segment_size and cap and node.slots < cap:
            continue
        key = None if request.segment_size and not has_domains else _cell_of(node)
        cells[key] += [Slot(node, gpu) for gpu in range(min(node.slots, cap or node.slots))]
    return sorted(cells.values(), key=lambda cell: -len(cell))


def _shares(sizes: list[int], wanted: list[int], pieces: tuple[int, int]) -> list[tuple[int, int]] | None:
    """The slots that trainer and generator take from each cell, in multiples of `pieces`. None if they cannot.

    The trainer chooses first, and takes from each cell the most that still leaves room for both.
    """
    (first, rest), (second, other_rest) = map(divmod, wanted, pieces)
    if rest or other_rest:
        return None
    # most[cell][n]: the most pieces for the generator from this cell on, if the trainer takes n from them.
    most = np.full((len(sizes) + 1, first + 1), -(2**30), np.int32)
    most[-1, 0] = 0
    for at, size in reversed(list(enumerate(sizes))):
        for taken in range(min(size // pieces[0], first) + 1):
            left = (size - taken * pieces[0]) // pieces[1]
            np.maximum(most[at, taken:], most[at + 1, : first + 1 - taken] + left, out=most[at, taken:])
    if most[0, first] < second:
        return None
    shares = []
    for at, size in enumerate(sizes):
        for taken in range(min(size // pieces[0], first), -1, -1):
            left = min((size - taken * pieces[0]) // pieces[1], second)
            if most[at + 1, first - taken] >= second - left:
                break
        shares.append((taken * pieces[0], left * pieces[1]))
        first, second = first - taken, second - left
    return shares


def _in_order(parts: list[list[Slot]]) -> list[Slot]:
    def key(part: list[Slot]) -> tuple[object, ...]:
        return part[0].node.domain is None, part[0].node.domain or "", part[0].node.rank, part[0].node.name

    return [slot for part in sorted(filter(None, parts), key=key) for slot in part]


def _what_is_missing(nodes: Sequence[Node], usable: int, request: Request) -> str:
    trainer, generator = request.needs
    counts = {"train": trainer.slots, "generate": generator.slots, "run the teacher": request.teacher}
    uses = [f"{count} to {use}" for use, count in counts.items() if count]
    roles = f" ({' and '.join(uses)})" if len(uses) > 1 else ""
    text = f"The run needs {request.slots} GPU(s) or CPU worker(s){roles}, and {len(nodes)} node(s) offer {usable}"
    if not request.segment_size:
        return f"{text}, so {request.slots - usable} are missing."
    full: dict[str, int] = defaultdict(int)
    for node in nodes:
        full[node.domain or "no domain"] += node.slots >= (request.slots_per_node or 0)
    listed = some_of((f"{count} in {domain}" for domain, count in full.items()), 10)
    return f"{text} in whole segments of {request.segment_size}. Nodes with {request.slots_per_node} free: {listed}."
