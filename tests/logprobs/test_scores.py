"""Values and gradients against the dense float64 reference."""

import pytest
import torch

from replay.logprobs import linear_logprobs, restricted, token_logprobs
from replay.rollouts import Support
from tests.logprobs.reference import assert_matches, random_case, softcap

ROWS = {
    "supports": ([3, 1, 5, 61, 1, 2, 17], ()),
    "only supports of one": ([1, 1, 1], ()),
    "nothing recorded": ([0, 0, 0, 0], ()),
    "heads": ([4, 4, 1, 1, 4], range(5)),
    "everything": ([3, 1, 0, 5, 7, 1, 2, 0, 1], (3, 4, 8)),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("entry", ["linear", "token"])
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("transform", [None, softcap])
@pytest.mark.parametrize("entropy_grad", [False, True])
def test_every_kind_of_row(entry, rows, transform, entropy_grad):
    sizes, heads = ROWS[rows]
    case = random_case(sizes, heads=heads)
    result = case.score(entry, logit_transform=transform, entropy_grad=entropy_grad)
    assert result.entropy.requires_grad == entropy_grad
    assert_matches(result, case.expected(transform(case.logits()) if transform else None), case.leaves)
    assert result.support_sizes.tolist() == case.kept().sum(1).tolist()
    assert not result.sampled_added.any()
    assert not result.kernel_fallback


@pytest.mark.parametrize("forward_cost", [0, 6, 10**6], ids=["gathered", "mixed", "tiled"])
@pytest.mark.parametrize("backward_cost", [0, 10**6], ids=["gathered", "tiled"])
@pytest.mark.parametrize("dtype", [torch.float64, *DTYPES])
def test_the_size_rule_changes_no_result(monkeypatch, forward_cost, backward_cost, dtype):
    monkeypatch.setattr(restricted, "CPU_FORWARD_COST", forward_cost)
    monkeypatch.setattr(restricted, "CPU_BACKWARD_COST", backward_cost)
    case = random_case([1, 9, 14, 2, 1, 30] * 4, dtype=dtype, width=136)
    assert_matches(case.score(entropy_grad=True), case.expected(), case.leaves)


@pytest.mark.parametrize("sizes", [[4, 1, 9, 2], [0, 0, 0]], ids=["support", "full"])
@pytest.mark.parametrize("hidden_dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", DTYPES)
def test_any_pair_of_dtypes_is_scored_in_fp32_even_under_autocast(monkeypatch, sizes, hidden_dtype, weight_dtype):
    monkeypatch.setattr(restricted, "CPU_BACKWARD_COST", 0)
    case = random_case(sizes, dtype=weight_dtype)
    case.hidden = case.hidden.detach().to(hidden_dtype).requires_grad_()
    expected = case.expected()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = case.score()
        assert result.logprobs.dtype == result.entropy.dtype == torch.float32
        assert_matches(result, expected, case.leaves)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("transform", [None, softcap])
def test_one_input_alone_can_be_trained(rows, trained, transform):
    sizes, heads = ROWS[rows]
    case = random_case(sizes, heads=heads)
    for name in ("hidden", "weight", "bias"):
        getattr(case, name).requires_grad_(name == trained)
    expected = case.expected(transform(case.logits()) if transform else None)
    assert_matches(case.score(logit_transform=transform), expected, case.leaves)


def test_a_frozen_head_keeps_the_small_gradient_of_a_confident_token():
    case = random_case([0] * 4, dtype=torch.bfloat16, bias=False)
    case.weight.requires_grad_(False)
    case.hidden = (3 * case.weight[case.tokens]).requires_grad_()
    case.temperature = torch.ones(4)
    expected = case.expected()[0]
    assert expected.max() > -0.01
    (ours,), (theirs,) = (torch.autograd.grad(x.sum(), case.hidden) for x in (case.score().logprobs, expected))
    assert ((ours - theirs).norm(dim=1) <= 0.01 * theirs.norm(dim=1)).all()


@pytest.mark.parametrize("entry", ["linear", "token"])
def test_entropy_alone_has_a_gradient(entry):
    case = random_case([3, 0, 1, 4], heads=(3,))
    ours = torch.autograd.grad(case.score(entry, entropy_grad=True).entropy.sum(), case.leaves)
    torch.testing.assert_close(ours, torch.autograd.grad(case.expected()[1].sum(), case.leaves))


@pytest.mark.parametrize("entry", ["linear", "token"])
def test_without_restriction_a_mask_is_reported_as_a_head(entry):
    case = random_case([3, 1, 0, 6])
    result = case.score(entry, restrict=False)
    assert_matches(result, case.expected(kept=torch.ones(4, 61, dtype=torch.bool)), case.leaves)
    assert not result.members.replayed.any()


def test_a_head_never_restricts():
    logits, tokens = torch.randn(2, 9), torch.tensor([8, 1])
    result = token_logprobs(logits, tokens, support=Support.from_rows([[0, 1], [1, 2]], replayed=False))
    torch.testing.assert_close(result.logprobs, logits.log_softmax(1)[[0, 1], tokens])


def test_members_describe_the_support_in_recorded_order():
    support = Support.from_rows([[7, 2], [], [4], [1, 3]], logprobs=[[-0.5, -1.0], [], [0.0], [-2.0, -3.0]])
    replayed = torch.tensor([[True, True], [True, False]])
    tokens = torch.tensor([[2, 5], [4, 8]])
    members = token_logprobs(torch.randn(2, 2, 9), tokens, support=support, replayed=replayed).members
    assert members.rows.tolist() == [0, 0, 2, 3, 3]
    assert members.ids.tolist() == [7, 2, 4, 1, 3]
    assert members.is_sampled.tolist() == [False, True, True, False, False]
    assert members.replayed.tolist() == [True, True, True, False, False]
    assert members.sampler_logprobs.tolist() == [-0.5, -1.0, 0.0, -2.0, -3.0]
    assert members.has_sampler_logprobs


@pytest.mark.parametrize("logprobs", [None, [[-0.1, float("nan")]]])
def test_missing_sampler_logprobs_are_nan_and_flagged(logprobs):
    support = Support.from_rows([[0, 1]], logprobs=logprobs)
    members = token_logprobs(torch.randn(1, 3), torch.tensor([0]), support=support).members
    assert members.sampler_logprobs[1].isnan()
    assert not members.has_sampler_logprobs


@pytest.mark.parametrize("support", [None, Support.empty(2)])
def test_there_are_no_members_without_a_recorded_row(support):
    assert token_logprobs(torch.randn(2, 3), torch.tensor([0, 1]), support=support).members is None


@pytest.mark.parametrize("sizes", [[0] * 6, [2, 0, 1, 0, 5, 3]])
def test_a_shifted_slice_of_batched_logits(sizes):
    case = random_case(sizes)
    padded = torch.nn.functional.pad(case.logits().view(2, 3, -1), (0, 0, 2, 1))
    untouched = padded.detach().clone()
    case.temperature = torch.tensor([0.5, 2.0]).repeat_interleave(3)
    result = token_logprobs(
        padded[:, 2:-1],
        case.tokens.view(2, 3).int(),
        support=case.support,
        temperature=torch.tensor([0.5, 2.0]),
        logit_transform=lambda logits: logits.mul_(0.5),
    )
    assert result.logprobs.shape == result.entropy.shape == result.support_sizes.shape == (2, 3)
    assert_matches(result, case.expected(case.logits() * 0.5), case.leaves)
    assert torch.equal(padded, untouched)


def test_batched_hidden_states():
    case = random_case([2, 0, 1, 0, 5, 3], bias=False)
    options = {"support": case.support, "temperature": case.temperature.view(2, 3)}
    result = linear_logprobs(case.hidden.view(2, 3, -1), case.weight, case.tokens.view(2, 3), **options)
    assert result.logprobs.shape == (2, 3)
    assert_matches(result, case.expected(), case.leaves)


@pytest.mark.parametrize("sizes", [[0] * 16, [61, 61]])
def test_minus_infinity_bans_a_token_even_for_a_whole_tile(sizes):
    case = random_case(sizes)
    case.tokens[:] = 60
    kept = (torch.arange(61) >= 40).expand(len(sizes), -1)
    logits = case.logits().masked_fill(~kept, -torch.inf)
    result = token_logprobs(logits, case.tokens, support=case.support, temperature=case.temperature, entropy_grad=True)
    logprobs, entropy, _ = case.expected(kept=kept)
    ours, theirs = result.logprobs + result.entropy, logprobs + entropy
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), case.leaves) for x in (ours, theirs)))


@pytest.mark.parametrize("entry", ["linear", "token"])
@pytest.mark.parametrize("sizes", [[], [1, 1]], ids=["no rows", "supports of one"])
def test_a_call_with_no_work_still_gives_every_input_a_gradient(entry, sizes):
    case = random_case(sizes, dtype=torch.bfloat16)
    result = case.score(entry)
    result.logprobs.sum().backward()
    assert result.logprobs.tolist() == result.entropy.tolist() == [0.0] * len(sizes)
    assert all(leaf.grad is not None and not leaf.grad.any() for leaf in case.leaves)
