"""Routing metrics and the load-balancing loss, against counts made in plain Python."""

import math
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.operations import OperationCounter
from replay.errors import ReplayError
from replay.metrics import describe
from replay.routing import force_routes, record_routes
from tests.families.catalog import shared
from tests.models import tiny_model
from tests.routing.helpers import logits_of, random_routes, random_tokens

TOKENS = random_tokens(3, 5)
WEIGHTS = torch.tensor([[3, 3, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])
MOE_LAYERS = (0, 2)


@pytest.fixture
def model():
    return tiny_model(mlp_only_layers=[1])


def watch_logits(model, layers=MOE_LAYERS):
    logits = {}
    for layer in layers:
        model.model.layers[layer].mlp.gate.register_forward_hook(
            lambda _, __, output, layer=layer: logits.update({layer: output[0].double().unflatten(0, (-1, 5))})
        )
    return logits


def mixed_routes(model):
    """Own routes in reversed order, with some foreign rows and some unrecorded ones."""
    with record_routes(model) as run:
        logits_of(model, TOKENS)
    routes = run.routes.flip(-1)
    routes[:, 2, 2] = random_routes(model, TOKENS)[:, 2, 2]
    routes[0, 3] = random_routes(model, TOKENS)[0, 3]
    routes[0, 4] = routes[1, 1, 0] = -1
    return routes


def test_metrics_equal_a_count_by_hand(model):
    routes, logits = mixed_routes(model), watch_logits(model)
    with force_routes(model, routes) as run:
        logits_of(model, TOKENS)

    replayed, differing, load = Counter(), Counter(), {layer: Counter() for layer in MOE_LAYERS}
    replayed_tokens = differing_tokens = entropy = 0
    for row, position in torch.ones_like(TOKENS).nonzero().tolist():
        weight, verdicts = int(WEIGHTS[row, position]), []
        for layer in MOE_LAYERS:
            scores, forced = logits[layer][row, position].detach(), set(routes[row, position, layer].tolist()) - {-1}
            own = set(scores.topk(2).indices.tolist())
            assert run.disagreement[row, position, layer] == (bool(forced) and forced != own)
            verdicts += [forced != own] * bool(forced)
            replayed[layer] += weight * bool(forced)
            differing[layer] += weight * (bool(forced) and forced != own)
            load[layer].update(dict.fromkeys(forced or own, weight))
            entropy -= weight * sum(p * math.log(p) for p in scores.softmax(0).tolist())
        replayed_tokens += weight * bool(verdicts)
        differing_tokens += weight * any(verdicts)

    tokens = int(WEIGHTS.sum())
    expected = {
        "routing/replayed_share": replayed.total() / (2 * tokens),
        "routing/disagreement": differing.total() / replayed.total(),
        "routing/disagreement/layer_00": differing[0] / replayed[0],
        "routing/disagreement/layer_01": 0,
        "routing/disagreement/layer_02": differing[2] / replayed[2],
        "routing/token_disagreement": differing_tokens / replayed_tokens,
        "routing/entropy": entropy / (2 * tokens),
        "routing/max_load": sum(max(counts.values()) / (2 * tokens / 8) for counts in load.values()) / 2,
        "routing/unused_experts": sum(8 - len(+counts) for counts in load.values()) / 16,
    }
    reduced = run.metrics(WEIGHTS).reduce()
    assert reduced == pytest.approx(expected)
    assert reduced.tables["routing/expert_counts"] == [[load.get(i, Counter())[e] for e in range(8)] for i in range(3)]
    assert 0 < expected["routing/disagreement"] < 1
    assert expected["routing/unused_experts"] > 0
    assert all(describe(key) for key in reduced)


def test_splitting_a_step_changes_neither_metrics_nor_loss(model):
    routes = mixed_routes(model)

    def step(*parts):
        metrics, losses = [], []
        for rows in parts:
            with force_routes(model, routes[rows], load_balancing=True) as run:
                logits_of(model, TOKENS[rows])
            metrics.append(run.metrics(WEIGHTS[rows]))
            losses.append(run.load_balancing_loss(WEIGHTS[rows] > 0))
        return sum(metrics).reduce(), torch.cat(losses)

    whole, split = step([0, 1, 2]), step([0], [1, 2])
    assert split[0] == pytest.approx(whole[0])
    torch.testing.assert_close(split[1], whole[1])


def test_recording_and_an_empty_batch_report_the_same_keys(model):
    with force_routes(model, random_routes(model, TOKENS)) as forcing:
        logits_of(model, TOKENS)
    with record_routes(model, load_balancing=True) as recording:
        logits_of(model, TOKENS)
    assert recording.metrics().keys() == forcing.metrics().keys() == forcing.metrics(WEIGHTS * 0).keys()
    assert recording.metrics()["routing/replayed_share"] == recording.metrics()["routing/disagreement"] == 0
    assert all(map(math.isfinite, forcing.metrics(WEIGHTS * 0).values()))
    assert recording.load_balancing_loss(WEIGHTS * 0).tolist() == [0, 0, 0]


def test_relabelled_experts_show_as_disagreement(model):
    with record_routes(model) as own:
        logits_of(model, TOKENS)
    with force_routes(model, torch.where(own.routes >= 0, (own.routes + 1) % 8, -1)) as run:
        logits_of(model, TOKENS)
    assert not describe("routing/disagreement").is_healthy(run.metrics()["routing/disagreement"])


def test_load_balancing_counts_the_experts_that_ran(model):
    routes, logits = random_routes(model, TOKENS), watch_logits(model)
    with force_routes(model, routes, load_balancing=True) as run:
        logits_of(model, TOKENS)
    present = WEIGHTS > 0

    def by_formula(row, layer):
        ids = routes[row, present[row], layer].flatten().long()
        return 8 * (ids.bincount(minlength=8) / len(ids)).double() @ logits[layer][row, present[row]].softmax(1).mean(0)

    expected = torch.stack([(by_formula(row, 0) + by_formula(row, 2)) / 2 for row in range(3)]).float()
    loss = run.load_balancing_loss(present)
    torch.testing.assert_close(loss, expected)
    router = model.model.layers[0].mlp.gate.weight
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), router, retain_graph=True) for x in (loss, expected)))

    positions = torch.tensor([[10, 0, 0], [5, 6, 7]])
    picked = run.load_balancing_loss(torch.tensor([[1, 0, 0], [1, 1, 1]]), positions)
    torch.testing.assert_close(picked, expected[[2, 1]])


@pytest.mark.parametrize(
    ("name", "affinity"),
    [
        ("cohere2_moe", torch.exp),
        ("deepseek_v2", torch.exp),
        ("deepseek_v3", torch.sigmoid),
        ("deepseek_v4", lambda logits: logits.exp().log1p().sqrt()),
    ],
)
def test_entropy_is_of_the_familys_own_scores_before_bias_and_group_limit(name, affinity):
    model, logits = shared(name), []
    gates = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    hooks = [gate.register_forward_hook(lambda _, __, output: logits.append(output[0])) for gate in gates]
    with record_routes(model) as run, torch.no_grad():
        logits_of(model, TOKENS)
    for hook in hooks:
        hook.remove()
    expected = torch.distributions.Categorical(probs=affinity(torch.cat(logits).double())).entropy().mean()
    assert run.metrics()["routing/entropy"] == pytest.approx(float(expected))


def test_misuse_is_explained(model):
    with record_routes(model) as run:
        logits_of(model, TOKENS)
    with pytest.raises(ReplayError, match="load_balancing=True"):
        run.load_balancing_loss()
    with pytest.raises(ReplayError, match=r"weights must have shape \[3, 5\]"):
        run.metrics(WEIGHTS.T)


class CountSynchronisations(TorchDispatchMode):
    """Counts the operators that make a GPU's host wait."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masks = func is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        dynamic = func is not torch.ops.aten.index.Tensor and torch.Tag.dynamic_output_shape in func.tags
        self.count += masks or dynamic or torch.Tag.data_dependent_output in func.tags
        return func(*args, **(kwargs or {}))

    def __enter__(self):
        """A copy to the host waits too, but dispatches nothing for a tensor that is there already."""

        def to_host(tensor):
            self.count += 1
            return tensor

        self.copies = patch.object(torch.Tensor, "cpu", to_host)
        self.copies.start()
        return super().__enter__()

    def __exit__(self, *error):
        self.copies.stop()
        return super().__exit__(*error)


def test_nothing_waits_for_the_device(model):
    routes = random_routes(model, TOKENS)
    with CountSynchronisations() as stock:
        logits_of(model, TOKENS).sum().backward()
    with CountSynchronisations() as ours, force_routes(model, routes, aligned=True, load_balancing=True) as run:
        (logits_of(model, TOKENS).sum() + run.load_balancing_loss(WEIGHTS).sum()).backward()
        _ = run.metrics(WEIGHTS), run.routes, run.disagreement
    assert ours.count == stock.count
    with CountSynchronisations() as validating, force_routes(model, routes):
        logits_of(model, TOKENS)
    assert validating.count > stock.count


@pytest.mark.parametrize(("checkpointing", "balancing", "has_gaps"), [(0, 0, 0), (0, 0, 1), (1, 0, 1), (0, 1, 0)])
def test_forcing_adds_one_operation_to_a_layer_or_two_with_unrecorded_rows(checkpointing, balancing, has_gaps):
    def added(layers):
        model = tiny_model(num_hidden_layers=layers).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        routes = random_routes(model, TOKENS)
        routes[:has_gaps] = -1
        with OperationCounter() as stock:
            logits_of(model, TOKENS).sum().backward()
        model.zero_grad()
        with OperationCounter() as ours, force_routes(model, routes, aligned=True, load_balancing=balancing) as run:
            loss = logits_of(model, TOKENS).sum()
            (loss + run.load_balancing_loss().sum() if balancing else loss).backward()
            _ = run.metrics(WEIGHTS), run.routes, run.disagreement
        return ours.counts.total() - stock.counts.total()

    # The load-balancing loss is a second source of gradient for the scores, which costs an addition.
    assert 0 < added(4) - added(2) <= 2 * (1 + has_gaps + balancing)


def test_large_inputs_keep_no_scores_and_give_the_same_results(model, monkeypatch):
    def results(balancing):
        with force_routes(model, random_routes(model, TOKENS), load_balancing=balancing) as run:
            logits_of(model, TOKENS)
        kept = any(choice.scores is not None for choice in run._trace.choices)
        return kept, dict(run.metrics(WEIGHTS).reduce()), run.load_balancing_loss(WEIGHTS) if balancing else None

    _, metrics, loss = results(balancing=True)
    for module in ("replay.routing.contexts", "replay.routing.run"):
        monkeypatch.setattr(f"{module}.SCORES_AT_ONCE", 1)
    assert results(balancing=False)[:2] == (False, pytest.approx(metrics))
    torch.testing.assert_close(results(balancing=True)[2], loss)
