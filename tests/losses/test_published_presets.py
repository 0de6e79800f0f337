"""VESPO, M2PO, A-3PO, TOPR and RDC against what public implementations returned. tests/data/README.md names them."""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import replay
from benchmarks.enumeration import enumeration
from replay import ReplayError, losses
from replay.losses import preset
from replay.scoring import route_drift
from replay.scoring.drift import usage_distance
from replay.step import MicroBatch, UpdateRule
from tests.losses.steps import Step, assert_close, run

GOLDEN = json.loads(lzma.decompress((Path(__file__).parents[1] / "data" / "golden_presets.json.xz").read_bytes()))
IDS = {"tokens", "staleness", "sampler_routes", "trainer_routes"}
# A case that is named after a preset runs it unchanged.
VARIANTS = {
    "vespo_other_shape": preset("vespo", weight=losses.VESPO(1, 0.5, 2.5, 4)),
    "m2po_wide_budget": preset("m2po", objective={"budget": 0.15}),
    "m2po_within_budget": preset("m2po", objective={"budget": 2}),
    "m2po_clips_all": preset("m2po", objective={"budget": 1e-9}),
    "a3po_tight": preset("a3po", objective=losses.PPO(0.1, 0.1), weight={"high": 1.5}),
    "a3po_clamped": preset("a3po", objective=losses.PPO(), weight=losses.Truncate(1.5)),
    "topr_by_token": preset("topr", weight={"level": "token"}),
    "rdc_buckets": preset("rdc", reject={"name": "route_drift", "share": 0.3, "smoothing": 2, "edges": [2, 9, 14]}),
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["id"])
def test_matches_the_public_implementation_however_the_step_is_split(case, parts):
    recipe = VARIANTS.get(case["id"]) or preset(case["id"])
    x = {
        name: torch.tensor(value, dtype=torch.int64 if name in IDS else torch.float64)
        for name, value in GOLDEN["inputs"][case["inputs"]].items()
    }
    leaf = "logits" if "logits" in x else "logprobs"
    parameter = x[leaf].requires_grad_()
    if leaf == "logits":
        x["logprobs"] = replay.token_logprobs(x.pop("logits"), x.pop("tokens")).logprobs
    if recipe.needs_route_drift:
        recorded = x.pop("sampler_routes").masked_fill(x["mask"][..., None, None] == 0, -1)
        x |= {"route_drift": usage_distance(recorded, x.pop("trainer_routes"), 16), "old_logprobs": parameter.detach()}
    micro_batches = [{name: values.chunk(parts)[part] for name, values in x.items()} for part in range(parts)]
    totals = replay.totals([losses.correct(**each, recipe=recipe) for each in micro_batches])
    outs = [replay.policy_loss(**each, recipe=recipe, totals=totals) for each in micro_batches]
    loss = sum(out.loss for out in outs)
    ours = x | {"loss": loss, f"grad_{leaf}": torch.autograd.grad(loss, parameter)[0]}
    ours |= {"weights": torch.cat([out.weights for out in outs]), "keep_mask": torch.cat([out.keep for out in outs])}
    for name, expected in case["outputs"].items():
        assert_close(ours[name].double(), expected, rtol=case["rtol"], atol=case["atol"])


def test_m2po_clips_the_same_tokens_when_the_pre_pass_rounds_otherwise():
    step, recipe = Step(), preset("m2po")
    batch = step.micro_batch()
    expected, metrics = step.whole(recipe)
    assert metrics["loss/clip_share"] > 0
    for error in (1e-6, -1e-6):
        totals = replay.totals([replace(batch, logprobs=batch.logprobs + error).counted(recipe)])
        assert_close(step.gradient(batch.loss(recipe, totals).loss), expected)


def test_an_estimated_old_policy_hides_no_mismatch():
    batch = Step().micro_batch()
    estimated, plain = (batch.loss(preset(name)).metrics for name in ("a3po", "ppo"))
    assert estimated["mismatch/k3"] == plain["mismatch/k3"] > 0


@pytest.mark.parametrize(
    ("drift", "kept"), [([0, 0, 0], [1, 1, 1]), ([0.2, 0.2, 0], [1, 1, 1]), ([0.1, 0.2, 0], [1, 0, 1])]
)
def test_route_drift_keeps_ties(drift, kept):
    same = [[-1.0]] * 3
    _, gradient = run("rdc", same, same, [1, 1, 1], old_logprobs=same, route_drift=drift)
    assert_close(gradient[:, 0] * -3, kept)


@pytest.fixture(scope="module")
def world():
    return enumeration(noise=0.1, top_p=0.8)


def test_an_update_drops_the_sequences_whose_experts_drifted(world):
    model, batch = world.trainer, replay.collate(world.experiences[::4])
    with replay.record_routes(model) as own:
        model(batch.input_ids[:, :-1])

    def counts(routes):
        return torch.nn.functional.one_hot(routes[:, 1:5].long(), 8).sum((1, 3))

    expected = (counts(batch.routes) - counts(own.routes)).abs().sum((1, 2)).double() / (2 * 4 * 3 * 2)
    assert_close(route_drift(model, batch, replay.score(model, batch, routes=False)), expected)

    kept = expected <= expected.sort().values[len(batch) // 2 - 1]
    assert 0 < kept.sum() < len(batch)
    rule = UpdateRule(preset("rdc", reject=losses.RouteDrift(0.5)), {"routes": False})
    micro_batches = [MicroBatch(batch[rows], torch.ones(len(rows))) for rows in torch.arange(len(batch)).chunk(3)]
    denominators = rule.denominators(model, micro_batches, replay.totals(batch.mask))
    loss = sum(rule.loss(model, micro, denominators).loss for micro in micro_batches)
    plain = replace(rule, recipe=preset("rdc", reject=[])).loss(model, MicroBatch(batch, kept.float()), None).loss
    assert_close(*(torch.autograd.grad(each, model.lm_head.weight)[0] for each in (loss, plain)))


def test_route_drift_is_never_a_silent_zero(world):
    model, batch = world.trainer, replay.collate(world.experiences[:2])
    with pytest.raises(ReplayError, match="Replayed routes cannot drift"):
        route_drift(model, batch, replay.score(model, batch))
    bare = replay.collate([replace(world.experiences[0], routed_experts=None)])
    with pytest.raises(ReplayError, match="Sample 0: route drift needs the sampler's routes"):
        route_drift(model, bare, replay.score(model, bare))


ONE = [[-1.0]], [[-1.0]], [1.0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: UpdateRule(preset("rdc")), "replay.routes=false"),
        (lambda: UpdateRule(preset("a3po"), anchors_on_old=True), "loss.anchor=auto"),
        (lambda: preset("rdc", shrink_denominator=True), "cannot shrink"),
        (lambda: preset("m2po", centering=True), "depend on that token alone"),
        (lambda: preset("score_centering", estimate_old=True), "Unset estimate_old"),
        (lambda: losses.RouteDrift(8), "share must be below 1"),
        (lambda: losses.RouteDrift(edges=2048), "a list of lengths"),
        (lambda: run("a3po", *ONE), "estimate_old needs each token's age"),
        (lambda: run("a3po", *ONE, old_logprobs=ONE[0], staleness=[1]), "takes the place of old_logprobs"),
        (lambda: run("rdc", *ONE, old_logprobs=ONE[0]), "needs route_drift="),
        (lambda: run("m2po", *ONE, totals=replay.totals(torch.ones(1, 1))), "M2PO depends on the ratios of the whole"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ReplayError, match=message):
        mistake()
