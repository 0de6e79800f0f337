"""Emulated half-precision products are exact products, rounded once."""

import pytest
import torch

from replay import precision


@pytest.fixture(autouse=True)
def no_bf16_hardware(monkeypatch):
    monkeypatch.setattr(precision, "has_native_bf16", lambda device: False)


def outcome(product, operands, upstream):
    leaves = [each.detach().requires_grad_() for each in operands]
    result = product(*leaves)
    return [result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]


@pytest.mark.parametrize("sizes", [[5, 0, 1, 18], [0, 24, 0, 0]])
def test_grouped_products_and_their_gradients(sizes):
    operands, upstream = (torch.randn(24, 64).bfloat16(), torch.randn(4, 32, 64).bfloat16()), torch.randn(24, 32)
    ends = torch.tensor(sizes).cumsum(0).int()

    def by_hand(rows, weights):
        return torch.cat([part @ weight.T for part, weight in zip(rows.split(sizes), weights, strict=True)])

    expected = outcome(by_hand, [each.double() for each in operands], upstream.bfloat16())
    with precision.emulated_half_matmuls("cpu"):
        actual = outcome(lambda rows, weights: torch._grouped_mm(rows, weights.mT, ends), operands, upstream)
    for found, exact in zip(actual, expected, strict=True):
        assert found.dtype == torch.bfloat16
        torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-5)
