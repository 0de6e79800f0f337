"""Expected gradients, summed exactly over everything that a tiny sampler could draw."""

from dataclasses import replace
from itertools import product

import pytest
import torch

import replay
from replay import losses
from replay.losses import Recipe, Reinforce, preset
from tests.losses.steps import assert_close

V = 6


def expected_gradient(out, probabilities, parameter):
    """`out(i)` is the loss when outcome i is drawn."""
    loss = sum(probability * out(i).loss for i, probability in enumerate(probabilities))
    return torch.autograd.grad(loss, parameter, retain_graph=True)[0]


@pytest.mark.parametrize(
    ("weight", "unbiased"),
    [
        (losses.Ratio(level="sequence"), True),
        (losses.Ratio(), False),
        (losses.Ratio(level="geometric"), False),
        (losses.Truncate(level="sequence"), False),
    ],
)
def test_only_the_untruncated_sequence_weight_gives_the_true_policy_gradient(weight, unbiased):
    table = torch.randn(3, 3, 3, dtype=torch.float64, requires_grad=True)  # position, previous token, next token
    sequences = torch.tensor(list(product(range(3), repeat=3)))
    previous = torch.nn.functional.pad(sequences[:, :-1], (1, 0))
    trainer, sampler = (
        logits.log_softmax(-1)[torch.arange(3), previous, sequences]
        for logits in (table, table.detach() + torch.randn_like(table))
    )
    rewards = torch.randn(27, dtype=torch.float64)
    recipe = Recipe(objective=Reinforce(), weight=weight, aggregation="token-sum")

    # The loss is linear in the advantage, so folding each sequence's probability into it takes the expectation.
    out = replay.policy_loss(trainer, sampler, rewards * sampler.sum(1).exp(), torch.ones(27, 3), recipe=recipe)
    ours = torch.autograd.grad(out.loss, table, retain_graph=True)[0]
    truth = torch.autograd.grad(-(trainer.sum(1).exp() * rewards).sum(), table)[0]
    assert (ours - truth).abs().max() < 1e-12 if unbiased else (ours - truth).abs().max() > 1e-2


def one_token(recipe, logits, sampler, members, advantage, replayed):
    """The loss as a function of the sampled token. `sampler` holds the probabilities of the whole vocabulary."""
    support = replay.Support(members, [len(members)], sampler[members].log(), replayed=replayed)

    def out(token):
        scored = replay.token_logprobs(logits[None, None], torch.tensor([[token]]), support=support)
        tensors = scored.logprobs, sampler[token].log().view(1, 1), torch.tensor([advantage]), torch.ones(1, 1)
        return replay.policy_loss(*tensors, recipe=recipe, members=scored.members)

    return out


CENTERED = {
    "plain": preset("score_centering", weight=None),
    "masked": preset("score_centering"),
    "truncated": preset("reinforce", centering=True),
    "cis": preset("score_centering", weight="cis"),
    "cispo": preset("cispo", objective={"high": 1.5}, centering=True),
    **{name: preset(name, centering=True) for name in ("ppo", "sapo", "dppo_tv", "dppo_kl")},
    "ipo": preset(objective=losses.IPO(0.33), centering=True),
}


@pytest.mark.parametrize("advantage", [1.0, -1.0])
@pytest.mark.parametrize("recipe", CENTERED.values(), ids=CENTERED)
def test_centering_over_a_support_leaves_no_gradient_for_a_constant_advantage(recipe, advantage):
    logits = torch.tensor([0.45, 0.05, 0.1, 0.4, 0.3, 0.2], dtype=torch.float64).log().requires_grad_()
    sampler = torch.tensor([0.1, 0.5, 0.3, 0.1, 0, 0], dtype=torch.float64)

    def drift(recipe):
        out = one_token(recipe, logits, sampler, torch.arange(4), advantage, replayed=True)
        return expected_gradient(out, sampler[:4], logits).abs().max()

    assert drift(recipe) < 1e-12
    assert drift(replace(recipe, centering=False)) > 1e-2


@pytest.mark.parametrize("name", ["plain", "masked", "truncated", "cispo", "ppo", "sapo"])
@pytest.mark.parametrize("head", [[0.1, 0.2], [0.6, 0.35], [0.01, 0.02]])
def test_centering_from_a_head_is_exact_when_the_tails_are_proportional(name, head):
    logits = torch.tensor([0.5, 0.2, 0.1, 0.1, 0.06, 0.04], dtype=torch.float64).log().requires_grad_()
    head = torch.tensor(head, dtype=torch.float64)
    sampler = torch.cat([head, logits.detach()[2:].softmax(0) * (1 - head.sum())])
    out = one_token(CENTERED[name], logits, sampler, torch.arange(2), 1.0, replayed=False)
    assert expected_gradient(out, sampler, logits).abs().max() < 1e-12


def test_centering_leaves_the_exact_ratio_alone():
    logits = torch.randn(V, dtype=torch.float64, requires_grad=True)
    sampler = torch.randn(V, dtype=torch.float64).softmax(0)
    gradients = []
    for centering in (False, True):
        recipe = Recipe(objective=Reinforce(), weight=losses.Ratio(), centering=centering)
        out = one_token(recipe, logits, sampler, torch.arange(3), 1.0, replayed=False)(4)
        gradients.append(torch.autograd.grad(out.loss, logits)[0])
    assert_close(*gradients)


def test_tokens_without_members_are_left_uncentered_and_counted():
    logits = torch.randn(1, 2, V, dtype=torch.float64, requires_grad=True)
    sampler = torch.tensor([0.7, 0.3], dtype=torch.float64).log()
    scored = replay.token_logprobs(logits, torch.tensor([[0, 0]]), support=replay.Support([0, 1], [2, 0], sampler))
    tensors = scored.logprobs, sampler[None], torch.ones(1), torch.ones(1, 2)
    out = replay.policy_loss(*tensors, recipe=CENTERED["plain"], members=scored.members)
    assert_close(out.per_token[0, 1], -scored.logprobs[0, 1])
    assert out.metrics["loss/uncentered_share"] == 0.5


@pytest.mark.parametrize("divergence", ["tv", "kl"])
@pytest.mark.parametrize(("token", "buckets"), [(0, [[0], [1], [2, 3, 4, 5]]), (3, [[0], [1], [3], [2, 4, 5]])])
def test_topk_dppo_measures_the_head_the_sampled_token_and_the_rest(divergence, token, buckets):
    trainer = torch.tensor([0.42, 0.05, 0.2, 0.13, 0.1, 0.1], dtype=torch.float64)
    sampler = torch.tensor([0.4, 0.4, 0.02, 0.1, 0.05, 0.03], dtype=torch.float64)
    p, q = (torch.stack([side[bucket].sum() for bucket in buckets]) for side in (trainer, sampler))
    distance = ((p - q).abs().sum() / 2 if divergence == "tv" else (q * (q / p).log()).sum()).item()

    def dropped(kind, delta, advantage=1.0):
        recipe = Recipe(objective=losses.DPPO(kind, delta, delta))
        out = one_token(recipe, trainer.log(), sampler, torch.arange(2), advantage, replayed=False)(token)
        return out.loss == 0

    assert dropped(f"topk_{divergence}", distance - 1e-9)
    assert not dropped(f"topk_{divergence}", distance + 1e-9)
    assert not dropped(f"topk_{divergence}", distance - 1e-9, advantage=-1.0)
    assert not dropped(divergence, distance / 2)


@pytest.mark.parametrize(
    ("estimator", "target"),
    [("k1", "zero"), ("k2", "forward"), ("k3", "reverse"), ("k3+", "forward"), ("unbiased", "forward")],
)
def test_what_each_reference_kl_estimator_descends(estimator, target):
    logits = torch.randn(V, dtype=torch.float64, requires_grad=True)
    p, ref = logits.log_softmax(0), torch.randn(V, dtype=torch.float64).log_softmax(0)
    sampler = torch.randn_like(ref).log_softmax(0) if estimator == "unbiased" else p.detach()
    recipe = Recipe(kl=losses.ReferenceKL(1.0, estimator))

    def out(i):
        tensors = p[i].view(1, 1), sampler[i].view(1, 1), torch.zeros(1), torch.ones(1, 1)
        return replay.policy_loss(*tensors, recipe=recipe, ref_logprobs=ref[i].view(1, 1))

    exact = {"zero": 0 * p, "forward": p.exp() * (p - ref), "reverse": ref.exp() * (ref - p)}[target].sum()
    assert_close(expected_gradient(out, sampler.exp(), logits), torch.autograd.grad(exact, logits)[0])
