"""What a call may hold, compute and wait for, and what it can run inside of."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from replay.logprobs import LogitAdjustments, Truncation, linear_logprobs, restricted, token_logprobs
from replay.rollouts import Sampling, Support
from tests.logprobs.reference import assert_matches, gradients_of, outputs_of, random_case, softcap


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def matrix_products(case, **options):
    """The work of forward and backward, in products of all the hidden states with the whole head."""
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        case.score(**options).logprobs.sum().backward()
    return counter.get_total_flops() / (2 * len(case.hidden) * case.weight.numel())


@pytest.mark.parametrize("size", [0, 4])
def test_the_logits_are_never_held_whole(real_tiles, size):
    case = random_case([size] * 1024, vocabulary=24_000, width=4, dtype=torch.float32)
    with LargestTensor() as largest:
        case.score().logprobs.sum().backward()
    assert largest.elements < 1024 * 24_000 / (100 if size else 10)


def test_a_frozen_head_needs_no_more_products_than_a_plain_softmax():
    case = random_case([0] * 4, bias=False)
    assert matrix_products(case) == 4
    case.weight.requires_grad_(False)
    assert matrix_products(case) == 2


def test_narrow_supports_are_gathered_and_wide_ones_cost_one_dense_pass(real_tiles):
    assert matrix_products(random_case([2] * 200, vocabulary=3000)) == 0
    assert matrix_products(random_case([61] * 8)) == 3


def test_a_support_of_one_reads_nothing():
    case = random_case([1, 3, 1, 2], bias=False)
    with torch.no_grad():
        case.hidden[[0, 2]] = torch.nan
    result = case.score(entropy_grad=True)
    assert all(
        tensor.isfinite().all() for tensor in (*outputs_of(result), *gradients_of(outputs_of(result), case.leaves))
    )


@pytest.mark.parametrize("sizes", [[3, 1, 4], [0, 0]])
@pytest.mark.parametrize("frozen", [False, True])
def test_backward_reads_the_weight_again(sizes, frozen):
    """FSDP frees a gathered parameter's storage after forward and refills it before backward."""
    case = random_case(sizes, dtype=torch.bfloat16, bias=False)
    case.weight.requires_grad_(not frozen)
    expected, result = case.expected(), case.score()
    values, storage = case.weight.detach().clone(), case.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    case.weight.data.copy_(values)
    assert_matches(result, expected, case.leaves)


def test_the_weight_gradient_is_reproducible_and_accumulates(monkeypatch):
    monkeypatch.setattr(restricted, "CPU_BACKWARD_COST", 0)
    case = random_case([9] * 50, dtype=torch.float32)
    case.score().logprobs.sum().backward()
    once = case.weight.grad.clone()
    case.score().logprobs.sum().backward()
    assert torch.equal(case.weight.grad, 2 * once)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_activation_checkpointing(reentrant):
    case = random_case([3, 0, 1, 4], heads=(3,))
    logprobs = checkpoint(lambda _: case.score(logit_transform=softcap).logprobs, case.hidden, use_reentrant=reentrant)
    logprobs.sum().backward()
    expected = torch.autograd.grad(case.expected(softcap(case.logits()))[0].sum(), case.leaves)
    torch.testing.assert_close([leaf.grad for leaf in case.leaves], list(expected))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradient(mode):
    case = random_case([3, 0, 1, 4], heads=(3,))
    with mode():
        torch.testing.assert_close(
            outputs_of(case.score(logit_transform=softcap)), case.expected(softcap(case.logits()))
        )


def test_inside_a_compiled_function():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def score(hidden, weight, tokens, support, temperature):
        return linear_logprobs(hidden * 1, weight, tokens, support=support, temperature=temperature)

    for sizes in ([3, 0, 1, 4], [9, 2, 2, 0]):
        case = random_case(sizes, bias=False)
        support = case.support
        if torch.__version__ < "2.13":  # it guards on the fields of any frozen dataclass, even one that is passed on
            torch._dynamo.maybe_mark_dynamic(support.ids, 0)
        result = score(case.hidden, case.weight, case.tokens, support, case.temperature)
        assert_matches(result, case.expected(), case.leaves)
    assert len(graphs) == 1


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("gpu_cost", [0, 10**6])
def test_nothing_is_read_back_from_the_device(monkeypatch, frozen, gpu_cost):
    """A meta tensor has no values, so anything that would make a GPU's host wait raises."""
    monkeypatch.setattr(restricted, "GPU_COST", gpu_cost)
    case = random_case([3, 0, 1, 4], dtype=torch.bfloat16, device="meta")
    case.weight.requires_grad_(not frozen)
    case.bias.requires_grad_(not frozen)
    sequences = [(torch.arange(6), 2, range(4), Sampling(1.0, top_k=5, top_p=0.9, presence_penalty=1.0))]
    rebuilt = {
        "adjustments": LogitAdjustments.for_sequences(sequences),
        "truncation": Truncation.for_sequences(sequences),
    }
    for entry in ("linear", "token"):
        case.score(entry, **rebuilt).logprobs.sum().backward()
    assert all(leaf.grad.is_meta for leaf in case.leaves)
    assert token_logprobs(case.logits(), case.tokens.to("meta")).logprobs.is_meta
    assert token_logprobs(case.logits(), case.tokens, support=Support.empty(4)).logprobs.is_meta
