import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu.cluster.slurm import parse_duration
from gpu.cluster.topology import domain_in, sortable
from grpo.algorithm.batch import worker_shares
from grpo.algorithm.objective import objective_of
from grpo.config.recipe_files import load_recipe
from grpo.planning.placement import Need, Node, Request, Shortage, nodes_needed, place
from tests.support.parts import made_up_groups


def nodes_in(domains, slots=4):
    return [Node(f"id{at}", f"n{at}", slots, domain, sortable(f"n{at}")) for at, domain in enumerate(domains)]


NODES = st.lists(st.tuples(st.sampled_from(["a", "b", "c", None]), st.integers(0, 4)), max_size=7).map(
    lambda drawn: [Node(f"id{at}", f"n{at}", slots, domain, str(9 - at)) for at, (domain, slots) in enumerate(drawn)]
)
NEEDS = st.builds(lambda count, group: Need(count * group, group), st.integers(1, 3), st.integers(1, 4))


def cell(slot):
    return slot.node.domain or slot.node.id


def straddles(slots, group):
    return any(len(set(map(cell, slots[at : at + group]))) > 1 for at in range(0, len(slots), group))


def can_be_whole(nodes, *needs):
    """By trying every way."""
    room = Counter()
    for node in nodes:
        room[node.domain or node.id] += node.slots
    groups = [need.group for need in needs for _ in range(need.slots // need.group)]

    def fits(groups, sizes):
        return not groups or any(
            fits(groups[1:], [*sizes[:at], size - groups[0], *sizes[at + 1 :]])
            for at, size in enumerate(sizes)
            if size >= groups[0]
        )

    return fits(groups, list(room.values()))


@settings(max_examples=400)
@given(NODES, NEEDS, NEEDS, st.randoms())
def test_no_group_straddles_domains_if_it_can_be_avoided_and_neither_role_starves(nodes, trainer, generator, rng):
    request = Request(trainer, generator, colocated=False)
    if sum(node.slots for node in nodes) < request.slots:
        with pytest.raises(Shortage, match=f"{request.slots - sum(node.slots for node in nodes)} are missing"):
            place(nodes, request)
        return
    found = place(nodes, request)
    assert (len(found.trainer), len(found.generator)) == (trainer.slots, generator.slots)
    assert len({*found.trainer, *found.generator}) == request.slots
    assert all(gpu < node.slots for node, gpu in (*found.trainer, *found.generator))
    is_split = straddles(found.trainer, trainer.group) or straddles(found.generator, generator.group)
    assert is_split == bool(found.warnings) != can_be_whole(nodes, trainer, generator)
    for slots in (found.trainer, found.generator):
        order = [(node.domain is None, node.domain or "", node.rank, gpu) for node, gpu in slots]
        assert order == sorted(order)
    assert place(rng.sample(nodes, len(nodes)), request) == found


@given(st.lists(st.sampled_from("abc"), max_size=14), st.integers(1, 3), st.integers(1, 2), st.integers(1, 2))
def test_segments_are_whole_and_from_one_domain(domains, size, training, generating):
    request = Request(Need(4 * size * training), Need(4 * size * generating, 2), False, 4, size)
    if sum(count // size for count in Counter(domains).values()) < training + generating:
        with pytest.raises(Shortage, match=f"in whole segments of {size}"):
            place(nodes_in(domains), request)
        return
    found = place(nodes_in(domains), request)
    assert not straddles(found.trainer + found.generator, 4 * size)
    assert not {slot.node for slot in found.trainer} & {slot.node for slot in found.generator}


def test_nodes_without_a_domain_work_and_are_never_one_domain():
    found = place(nodes_in([None] * 12), Request(Need(48), Need(48, 8), True, 4, 2))
    assert [node.name for node, _ in found.trainer[::4]] == [f"n{at}" for at in range(12)]
    assert found.generator == found.trainer
    assert "6 of the generator's 6 model-parallel group(s) of 8 span" in found.warnings[1]


def test_a_colocated_engine_gets_the_domain_that_holds_it_whole():
    found = place(nodes_in("abb"), Request(Need(12), Need(8, 8), True, 4))
    assert ({cell(slot) for slot in found.generator}, found.warnings) == ({"b"}, [])
    assert (found.trainer[:8], len(set(found.trainer))) == (found.generator, 12)


def test_a_thousand_nodes_are_placed():
    nodes = nodes_in([f"rack{at // 18}" for at in range(1024)])
    found = place(nodes, Request(Need(2048, 32), Need(1536, 8), False, 4, 8))
    assert (len(found.trainer), found.warnings) == (2048, [])


def test_an_allocation_leaves_room_to_keep_engines_within_nodes():
    assert nodes_needed(Request(Need(3), Need(4, 4), False, 8)) == 1
    assert nodes_needed(Request(Need(1), Need(15, 5), False, 8)) == 3
    assert nodes_needed(Request(Need(64), Need(64, 16), True, 4)) == 16


def test_groups_are_dealt_by_their_tokens():
    groups = made_up_groups([(1, 0, 0, 0)] * 8)
    shares = worker_shares(groups, load_recipe("quickstart", ["trainer.workers=2"]))
    assert len({sum(len(group.prompt_ids) for group in share) for (share,) in shares}) == 1
    assert sorted(group.id for (share,) in shares for group in share) == [group.id for group in groups]


def test_few_large_groups_are_split_and_keep_their_advantages():
    groups = [replace(group, prompt_ids=group.prompt_ids[:2]) for group in made_up_groups([(1, 0, None, 0.5)] * 2)]
    groups = [
        replace(
            g,
            completions=tuple(
                replace(c, ids=np.zeros(50), logprobs=np.zeros(50), loss_mask=np.ones(50, bool)) for c in g.completions
            ),
        )
        for g in groups
    ]
    alone, shared = (load_recipe("quickstart", [f"trainer.workers={n}", "algorithm.scale=batch"]) for n in (1, 4))
    shares = [share for (share,) in worker_shares(groups, shared)]
    assert [sum(len(group.completions) for group in share) for share in shares] == [2] * 4
    whole, parts = objective_of(worker_shares(groups, alone)[0][0], alone), [objective_of(s, shared) for s in shares]
    assert sorted(a for part in parts for a in part.advantages.values()) == sorted(whole.advantages.values())
    assert sum(part.divisor for part in parts) == whole.divisor


UUID = "7ad3e1c0-0b5d-4f3e-9c1a-2b8f6d4e5a90"


def report(*gpus):
    section = (
        "GPU 00000008:01:00.0\n    Fabric\n"
        "        State        : {}\n        Status       : {}\n        CliqueId     : {}\n"
        "        ClusterUUID  : {}\n        Health\n            Status   : N/A\n    Processes        : None\n\n"
    )
    return "".join(section.format(*gpu) for gpu in gpus)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        ([("Completed", "Success", 4026, UUID)] * 4, f"{UUID}.4026"),
        ([("Completed", "Success", 0, UUID)], f"{UUID}.0"),
        ([("Completed", "Success", 1, UUID), ("Completed", "Success", 2, UUID)], None),
        ([("Completed", "Success", 0, "00000000-0000-0000-0000-000000000000")], None),
        ([("N/A",) * 4], None),
        ([("In Progress", "N/A", "N/A", "N/A")], None),
        ([("Completed", "Insufficient Resources", 7, UUID)], None),
        ([], None),
    ],
)
def test_a_domain_is_a_fabric_that_all_gpus_have_joined(gpus, expected):
    assert domain_in(report(*gpus)) == expected


def test_network_ranks_sort_as_people_count():
    addresses = ["b2.n9", "b2.n10", "b10.n1", "rack-A1.n1", "rack-B1.n1"]
    assert all(sortable(a) < sortable(b) for a, b in itertools.pairwise(addresses))


def test_slurms_durations():
    assert list(map(parse_duration, ("0:59", "1:02:03", "2-00:00:01", "UNLIMITED"))) == [59, 3723, 172801, float("inf")]


@given(NODES, NEEDS, NEEDS, st.booleans(), st.integers(1, 5))
def test_a_teacher_gets_gpus_of_its_own_whenever_enough_are_left(nodes, trainer, generator, colocated, teachers):
    request = Request(trainer, trainer if colocated else generator, colocated, teacher=teachers)
    if sum(node.slots for node in nodes) < request.slots:
        with pytest.raises(Shortage, match=f"{teachers} to run the teacher"):
            place(nodes, request)
        return
    placement = place(nodes, request)
    taken = {*placement.trainer, *placement.generator, *placement.teacher}
    assert (len(taken), len(placement.teacher)) == (request.slots, teachers)
    # The run holds a node's first GPUs, as many as it has ranks there.
    assert all(slot.gpu < sum(other.node == slot.node for other in taken) for slot in taken)
