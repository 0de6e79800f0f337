"""Half-precision arithmetic: emulated products, and casts over fp32 master weights."""

import pytest
import torch

from replay import precision
from replay.models.loading import fp32_names, round_buffers
from tests.families.catalog import FAMILIES, build
from tests.models import skip_if_it_fails_in_bf16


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


COMMON = ("granitemoe", "ernie4_5_moe", "deepseek_v3", "minimax")


@pytest.mark.parametrize(
    "family", [name if name in COMMON else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_fp32_masters_compute_as_the_stock_half_model_and_keep_fp32_gradients(family):
    skip_if_it_fails_in_bf16(family)
    masters, half = build(family), build(family)
    spared = fp32_names(masters)
    for name, tensor in half.state_dict(keep_vars=True).items():
        tensor.data = tensor.data if name in spared or not tensor.is_floating_point() else tensor.data.bfloat16()
    round_buffers(masters, torch.bfloat16)
    precision.compute_in(masters, torch.bfloat16, [each for name, each in masters.named_parameters() if name in spared])
    ids = torch.randint(3, 60, (2, 9))
    with precision.emulated_half_matmuls("cpu"):
        found, expected = (model(input_ids=ids, use_cache=False).logits for model in (masters, half))
        (found.float().square().sum() + expected.float().square().sum()).backward()
    assert torch.equal(found, expected)
    for ours, theirs in zip(masters.parameters(), half.parameters(), strict=True):
        assert ours.dtype == torch.float32 and (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:  # a tied weight's two gradients are added in fp32 on one side only
            assert ours.grad.dtype == torch.float32
            assert (ours.grad - theirs.grad).norm() <= 2**-7 * ours.grad.norm()
    assert masters.get_output_embeddings().weight.dtype == torch.float32


def half_layers():
    model = torch.nn.ModuleList([torch.nn.Linear(8, 8)])
    return model, torch.randn(4, 8).bfloat16().requires_grad_()


def test_a_layer_under_torchs_checkpoint_wrapper_is_cast_in_its_second_run_too():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, states = half_layers()
    layer = model[0]
    model[0] = checkpoint_wrapper(layer)
    precision.compute_in(model, torch.bfloat16)
    model[0](states).sum().backward()
    torch.testing.assert_close(layer.weight.grad, states.detach().sum(0).float().expand(8, 8))


def test_casts_survive_a_call_that_an_earlier_hook_refused():
    def refuse(*_):
        raise RuntimeError("refused")

    model, states = half_layers()
    hook = model[0].register_forward_pre_hook(refuse)
    precision.compute_in(model, torch.bfloat16)
    with pytest.raises(RuntimeError, match="refused"):
        model[0](states)
    hook.remove()
    assert model[0](states).dtype == torch.bfloat16
