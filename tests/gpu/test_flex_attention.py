"""The GPU's attention with real values, on a CPU."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from gpu.trainers.block_mask import BLOCK, block_mask_of
from gpu.trainers.fsdp import FsdpTrainer
from grpo.algorithm.packing import Segment, pack, tree_of
from grpo.planning.memory import compiles_layers
from tests.gpu.test_trainer import gradient_of, relative_gap
from tests.support.branching import branching_groups
from tests.support.flex_on_cpu import flex_on_cpu
from tests.support.parts import made_up_groups, plain_loss, plain_model, plan_for

SIZES = st.integers(1, 400) | st.sampled_from([BLOCK, 2 * BLOCK])
FORESTS = st.lists(branching_groups(SIZES), min_size=1, max_size=2).map(lambda groups: pack([*map(tree_of, groups)]))
# One block holds the end of the prompt and the start of its first branch, and is full all the same.
ACROSS_A_FORK = [Segment(0, 200, None, 0), Segment(200, 400, 0, 200), Segment(600, 300, 0, 200)]
TABLES = [
    f"{kind}{side}_{part}" for kind in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")
]


@given(FORESTS, st.integers(0, 2))
@example(SimpleNamespace(ids=range(900), segments=ACROSS_A_FORK), 0)
def test_the_blocks_are_those_that_torch_finds_by_testing_every_pair(packed, padding):
    length = BLOCK * (padding - len(packed.ids) // -BLOCK)
    ours = block_mask_of(packed.segments, length, torch.device("cpu"))
    theirs = create_block_mask(ours.mask_mod, None, None, length, length, device="cpu")
    assert ours.seq_lengths == theirs.seq_lengths
    for table in TABLES:
        torch.testing.assert_close(getattr(ours, table), getattr(theirs, table), atol=0, rtol=0)


@given(FORESTS, SIZES)
def test_with_a_window_no_block_is_skipped_or_left_unmasked_wrongly(packed, window):
    positions = torch.from_numpy(packed.positions)
    length, tokens = BLOCK * -(len(positions) // -BLOCK), len(positions)
    plain, ours = (block_mask_of(packed.segments, length, torch.device("cpu"), size) for size in (None, window))
    pairs = None, None, torch.arange(length)[:, None], torch.arange(length)
    seen = ours.mask_mod(torch.tensor(0), *pairs[1:])
    expected = plain.mask_mod(*pairs)[:tokens, :tokens] & (positions[:, None] - positions < window)
    assert torch.equal(seen[:tokens, :tokens], expected) and seen.diagonal().all()
    for places in packed.sequences():
        assert plain.mask_mod(*pairs)[places[-1]].nonzero()[:, 0].tolist() == places.tolist()
    blocks = seen.view(length // BLOCK, BLOCK, -1, BLOCK).transpose(1, 2).flatten(2)
    full = BlockMask.from_kv_blocks(ours.full_kv_num_blocks, ours.full_kv_indices).to_dense()[0, 0].bool()
    assert blocks[full].all() and not blocks[~ours.to_dense()[0, 0].bool()].any()


@pytest.mark.parametrize("family", ["gemma2", "gemma4", "gpt-oss", "qwen3.5"])
def test_the_flex_gradient_holds_with_windows_caps_sinks_and_recurrence(family_model, monkeypatch, family):
    groups, model = made_up_groups(), plain_model(folder := family_model(family))
    plain_loss(model, groups).backward()
    plan = plan_for(folder, "trainer={microbatch_tokens: 128, activation_checkpointing: true}")
    monkeypatch.setattr(type(plan), "compiles_layers", compiles_layers(plan.recipe, plan.architecture))
    with flex_on_cpu() as graphs:
        trainer = FsdpTrainer(folder, plan)
        trainer._packer._flex = True
        assert relative_gap(gradient_of(trainer, groups), model) < 1e-4
    assert any("flex_attention" in graph.code for graph in graphs)


def test_the_mask_of_a_long_row_needs_no_compiler(monkeypatch):
    monkeypatch.delattr(torch, "compile")
    branches = (Segment(start, 7168, 0, 1024) for start in range(1024, 65536, 7168))
    mask = block_mask_of([Segment(0, 1024, None, 0), *branches], 65536, torch.device("cpu"))
    assert isinstance(mask, BlockMask)
    # Triangles of 8 and of 56 blocks, and the prompt's 8 for each block of a branch.
    assert mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum() == 8 * 9 // 2 + 9 * (56 * 57 // 2 + 56 * 8)


@pytest.mark.parametrize(("kind", "layers_are_compiled"), [("llama", True), ("moe", False)])
def test_the_flex_gradient_equals_that_of_plain_sequences_with_one_graph_a_length(
    tiny, monkeypatch, kind, layers_are_compiled
):
    groups, model = made_up_groups(), plain_model(tiny(kind))
    plain_loss(model, groups).backward()
    plan = plan_for(tiny(kind), "trainer={microbatch_tokens: 64, activation_checkpointing: true}")
    monkeypatch.setattr(type(plan), "compiles_layers", layers_are_compiled)
    with flex_on_cpu() as graphs:
        trainer = FsdpTrainer(tiny(kind), plan)
        trainer._packer._flex = True
        assert relative_gap(gradient_of(trainer, groups), model) < 1e-4
    assert ["flex_attention" in graph.code for graph in graphs] == [True]


def test_an_adapter_in_compiled_layers_gets_the_eager_gradient(tiny, monkeypatch):
    plan = plan_for(tiny(), "trainer.microbatch_tokens=64", "model.lora.rank=4")
    eager = gradient_of(FsdpTrainer(tiny(), plan), made_up_groups())
    monkeypatch.setattr(type(plan), "compiles_layers", True)
    with flex_on_cpu() as graphs:
        trainer = FsdpTrainer(tiny(), plan)
        trainer._packer._flex = True
        torch.testing.assert_close(gradient_of(trainer, made_up_groups()), eager)
    assert len(graphs) == 2, "the first layer's input alone needs no gradient"
    assert any(gradient.any() for gradient in eager.values())
