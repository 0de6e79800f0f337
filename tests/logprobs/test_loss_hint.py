"""A hinted loss saves the full-vocabulary path a matrix product, and no hint changes a result."""

import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import replay
from replay import ReplayError, ReplayWarning
from replay.logprobs import LogitAdjustments, Truncation, sources
from tests.logprobs.reference import outputs_of, random_case, softcap
from tests.logprobs.test_resources import LargestTensor, matrix_products


def clipped(logprobs):
    """A per-token loss whose gradient depends on the logprob, and is 0 for some tokens."""
    return (torch.linspace(-1, 1, len(logprobs)).to(logprobs) * (logprobs + 5).exp().clamp(max=2)).sum()


@pytest.fixture
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ReplayWarning)
        yield


def assert_gradients_match(ours, theirs, leaves):
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (ours, theirs)), atol=1e-11, rtol=0)


@pytest.mark.parametrize("transform", [None, softcap])
@pytest.mark.parametrize("trained", [("hidden", "weight", "bias"), ("hidden",), ("weight",), ("bias",)])
@pytest.mark.parametrize(("sizes", "top"), [([0] * 20, ()), ([3, 0, 1, 4, 0] * 5, range(3, 25, 5))])
def test_a_right_hint_gives_the_float64_gradients(no_warning, sizes, top, trained, transform):
    case = random_case(sizes, heads=top)
    for name in ("hidden", "weight", "bias"):
        getattr(case, name).requires_grad_(name in trained)
    result = case.score(loss_hint=clipped, logit_transform=transform)
    expected = case.expected(transform(case.logits()) if transform else None)
    torch.testing.assert_close(outputs_of(result), expected, atol=1e-11, rtol=0)
    assert_gradients_match(clipped(result.logprobs), clipped(expected[0]), case.leaves)


def test_it_takes_three_products_and_a_frozen_head_with_top_logprobs_two():
    assert matrix_products(random_case([0] * 20), loss_hint=torch.sum) == 3
    case = random_case([4] * 20, heads=range(20), bias=False)
    case.weight.requires_grad_(False)
    assert (matrix_products(case), matrix_products(case, loss_hint=torch.sum)) == (3, 2)


def test_no_tensor_holds_the_logits_and_the_hint_is_called_six_times(real_tiles):
    case, calls = random_case([0] * 1200, vocabulary=32_000, width=4, dtype=torch.float32), []
    with LargestTensor() as largest:
        case.score(loss_hint=lambda logprobs: calls.append(int(logprobs.count_nonzero())) or logprobs.sum())
    assert calls == [200] * 6
    assert largest.elements < 1200 * 32_000 / 10


@pytest.mark.parametrize(
    ("hint", "loss"),
    [
        (clipped, lambda logprobs, members: clipped(logprobs) / 2),
        (clipped, lambda logprobs, members: clipped(logprobs) + 1e-6 * logprobs[-1]),
        (clipped, lambda logprobs, members: clipped(logprobs) + members.sum()),
        (lambda logprobs: logprobs.mean().exp(), lambda logprobs, members: logprobs.mean().exp()),
        (lambda logprobs: logprobs.sum() * torch.nan, lambda logprobs, members: logprobs.sum()),
    ],
    ids=["scaled", "one token", "members", "per sequence", "nan"],
)
def test_a_wrong_hint_warns_and_changes_no_gradient(hint, loss):
    case = random_case([0, 3] * 10, heads=range(20))
    ours, theirs = outputs_of(case.score(loss_hint=hint)), case.expected()
    with pytest.warns(ReplayWarning, match="did not foresee"):
        assert_gradients_match(loss(*ours[::2]), loss(*theirs[::2]), case.leaves)


@pytest.mark.parametrize("recipe", ["ppo", "cispo", "icepop"])
def test_policy_loss_can_be_the_hint(no_warning, recipe):
    case = random_case([0] * 20)
    sampler, advantages, mask = (
        case.expected()[0].detach() + 0.3 * torch.randn(20),
        torch.randn(4),
        torch.rand(4, 5) < 0.8,
    )

    def loss(logprobs):
        logprobs = logprobs.view(4, 5)
        old = logprobs.detach() if recipe == "icepop" else None
        return replay.policy_loss(logprobs, sampler.view(4, 5), advantages, mask, recipe=recipe, old_logprobs=old).loss

    assert_gradients_match(loss(case.score(loss_hint=loss).logprobs), loss(case.expected()[0]), case.leaves)


def test_with_penalties_and_a_rebuilt_truncation(no_warning):
    case = random_case([0] * 20)
    sequences = [(torch.arange(22), 2, range(20), replay.Sampling(top_k=9, top_p=0.9, repetition_penalty=1.3))]
    rules = {
        "adjustments": LogitAdjustments.for_sequences(sequences),
        "truncation": Truncation.for_sequences(sequences),
    }
    hinted, plain = case.score(loss_hint=clipped, **rules), case.score(**rules)
    assert torch.equal(hinted.support_sizes, plain.support_sizes)
    assert torch.equal(hinted.sampled_added, plain.sampled_added)
    assert_gradients_match(clipped(hinted.logprobs), clipped(plain.logprobs), case.leaves)


def test_a_bf16_head_loses_little_by_summing_its_blocks(no_warning):
    case = random_case([0] * 60, dtype=torch.bfloat16)
    ours = torch.autograd.grad(clipped(case.score(loss_hint=clipped).logprobs), case.leaves)
    wide = [leaf.detach().double().requires_grad_() for leaf in case.leaves]
    case.hidden, case.weight, case.bias = wide
    for mine, exact in zip(ours, torch.autograd.grad(clipped(case.expected()[0]), wide), strict=True):
        assert (mine - exact).norm() < torch.finfo(torch.bfloat16).eps / 2 * exact.norm()


@pytest.mark.parametrize(("size", "hint"), [(0, clipped), (0, None), (40, None)], ids=["hinted", "recomputed", "wide"])
def test_the_half_precision_products_of_a_gpu(monkeypatch, no_warning, size, hint):
    """A CPU has no product of bf16 operands with an fp32 result, so one is put in its place."""
    start, mm, addmm, used = sources.ProjectedLogits.__init__, torch.mm, torch.addmm, set()

    def as_on_a_gpu(head, *args):
        start(head, *args)
        head.gradient_dtype, head.states = torch.bfloat16, head.states.bfloat16()

    def widening(product):
        def call(*operands, out_dtype, **options):
            used.update(operand.dtype for operand in operands[-2:])
            return product(*(operand.to(out_dtype) for operand in operands), **options)

        return call

    case = random_case([size] * 60, dtype=torch.bfloat16)
    expected = torch.autograd.grad(clipped(case.expected()[0]), case.leaves)
    monkeypatch.setattr(sources.ProjectedLogits, "__init__", as_on_a_gpu)
    monkeypatch.setattr(torch, "mm", widening(mm))
    monkeypatch.setattr(torch, "addmm", widening(addmm))
    ours = torch.autograd.grad(clipped(case.score(loss_hint=hint).logprobs), case.leaves)
    assert used == {torch.bfloat16}
    for mine, exact in zip(ours, expected, strict=True):
        assert (mine - exact).float().norm() < torch.finfo(torch.bfloat16).eps * exact.float().norm()


def test_backward_twice_accumulates(no_warning):
    case = random_case([0] * 20)
    loss = clipped(case.score(loss_hint=clipped).logprobs)
    loss.backward(retain_graph=True)
    loss.backward()
    expected = torch.autograd.grad(2 * clipped(case.expected()[0]), case.leaves)
    torch.testing.assert_close([leaf.grad for leaf in case.leaves], list(expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(no_warning, reentrant):
    case = random_case([0] * 8)
    clipped(
        checkpoint(lambda _: case.score(loss_hint=clipped).logprobs, case.hidden, use_reentrant=reentrant)
    ).backward()
    expected = torch.autograd.grad(clipped(case.expected()[0]), case.leaves)
    torch.testing.assert_close([leaf.grad for leaf in case.leaves], list(expected))


def test_a_hint_that_cannot_help_is_never_called():
    random_case([0] * 20).score(loss_hint=pytest.fail, entropy_grad=True)
    random_case([3] * 20).score(loss_hint=pytest.fail)
    random_case([0]).score(loss_hint=pytest.fail)
    with torch.no_grad():
        assert not random_case([0] * 20).score(loss_hint=pytest.fail).logprobs.requires_grad


@pytest.mark.parametrize("hint", [torch.neg, lambda logprobs: logprobs.sum().detach(), lambda logprobs: 1.0])
def test_a_hint_that_is_no_loss_is_named(hint):
    with pytest.raises(ReplayError, match="`loss_hint` must return the loss"):
        random_case([0] * 20).score(loss_hint=hint)
