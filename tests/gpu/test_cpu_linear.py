import copy

import pytest
import torch

from gpu.models.cpu_linear import packed_weights, use_cpu_kernels


def layers(has_fast_bfloat16, bias=True):
    torch.manual_seed(0)
    ours = torch.nn.Linear(96, 40, bias, dtype=torch.bfloat16)
    exact = copy.deepcopy(ours).double()
    use_cpu_kernels(ours, has_fast_bfloat16)
    return ours, exact


def assert_rounded_once(found, exact):
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(7, 96), (2, 150, 96)])
def test_widened_passes_round_only_their_results(bias, shape):
    (ours, exact), given = layers(False, bias), torch.randn(shape).bfloat16().requires_grad_()
    wide, gradient = given.detach().double().requires_grad_(), torch.randn(*shape[:-1], 40).bfloat16()
    assert_rounded_once(ours(given), exact(wide))
    ours(given).backward(gradient)
    exact(wide).backward(gradient.double())
    for found, expected in zip((given, *ours.parameters()), (wide, *exact.parameters()), strict=True):
        assert_rounded_once(found.grad, expected.grad)


@pytest.mark.parametrize("has_fast_bfloat16", [True, False])
@torch.no_grad()
def test_packed_weights_follow_every_update(has_fast_bfloat16):
    (ours, exact), given = layers(has_fast_bfloat16), torch.randn(5, 3, 96).bfloat16()[:, -1:]
    for _ in range(2):
        with packed_weights(ours):
            assert_rounded_once(ours(given), exact(given.double()))
        ours.weight.mul_(2)
        exact.weight.mul_(2)
        for shaped in (given, given[:, 0]):
            assert_rounded_once(ours(shaped), exact(shaped.double()))
