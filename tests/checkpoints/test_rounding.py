import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from checkpoints.rounding import compute_copy, rounded_without_bias

ROUNDINGS = {
    "for the passes": lambda exact, dtype: compute_copy(exact, dtype, "unbiased"),
    "for publication": rounded_without_bias,
}


def kept_share(rounded, base, update):
    return float(((rounded.double() - base) * update).sum() / update.double().square().sum())


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_an_update_far_below_one_step_is_kept(rounding):
    random = torch.Generator().manual_seed(0)
    base = (0.1 * torch.randn(1000, 1000, generator=random)).bfloat16().float()
    update = 1e-5 * torch.randn(base.shape, generator=random)
    assert kept_share((base + update).bfloat16(), base, update) < 0.2
    assert kept_share(ROUNDINGS[rounding](base + update, torch.bfloat16), base, update) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_publication_is_also_without_bias_where_all_values_are_equal(dtype):
    rounded = rounded_without_bias(torch.full((5_000_000,), 1 + 1e-5), dtype)
    assert float(rounded.double().mean()) - 1 == pytest.approx(1e-5, rel=0.05)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@given(st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=1, max_size=30))
def test_the_result_is_a_neighbour_and_what_the_type_can_hold_stays(rounding, values):
    exact = torch.tensor(values)
    rounded = ROUNDINGS[rounding](exact, torch.bfloat16)
    assert ((rounded.view(torch.int16).int() - (exact.view(torch.int32) >> 16)) % 2**16 <= 1).all()
    assert torch.equal(ROUNDINGS[rounding](rounded.float(), torch.bfloat16), rounded)


def test_the_copy_for_the_passes_does_not_depend_on_how_a_tensor_is_split():
    exact = torch.randn(700, 900, generator=torch.Generator().manual_seed(0))
    pieces = [compute_copy(piece, torch.bfloat16, "unbiased") for piece in exact.T.split(123)]
    assert torch.equal(torch.cat(pieces).T, compute_copy(exact, torch.bfloat16, "unbiased"))
