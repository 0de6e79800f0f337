"""What holds for every recipe: junk and extremes do no harm, and how a step is split changes nothing."""

import math
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import replay
from replay.metrics import describe
from tests.distributed import run_ranks
from tests.losses.steps import RECIPES, Step

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
SPLITS = [[range(8)], [[7, 0, 3], [1, 2, 4, 5, 6]], [[0, 1, 2], [3, 4, 5], [6, 7]], [[row] for row in range(8)]]


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-10, atol=1e-12)
    assert dict(actual[1]) == pytest.approx(dict(expected[1]), rel=1e-9, abs=1e-12)


def assert_finite(gradient, metrics):
    assert gradient.isfinite().all()
    assert [key for key, value in metrics.items() if not math.isfinite(value)] == []


@every_recipe
def test_micro_batches_give_the_gradient_and_metrics_of_the_whole_step(recipe):
    step = Step()
    whole = step.whole(recipe)
    assert whole[0].abs().sum() > 0
    for split in SPLITS:
        assert_same(step.accumulate(recipe, [step.micro_batch(list(rows)) for rows in split]), whole)


@every_recipe
def test_junk_in_masked_slots_changes_nothing(recipe):
    step = Step()
    clean = step.micro_batch()
    live = {clean.mask.shape: clean.mask, clean.advantages.shape: clean.mask.any(1)}
    live[clean.members.rows.shape] = clean.mask.flatten()[clean.members.rows]
    expected = step.whole(recipe, clean)
    for junk in (math.nan, -math.inf, math.inf, 200.0):
        # Added rather than selected, so that a gradient which leaks into a masked slot reaches the logits.
        dirty = clean.map(lambda x, junk=junk: x + torch.where(live[x.shape], 0.0, junk))
        assert_same(step.whole(recipe, dirty), expected)
    gap = replace(clean, sampler_logprobs=clean.sampler_logprobs - 200 * ~clean.mask)
    assert_same(step.whole(recipe, gap), expected)


@every_recipe
@pytest.mark.parametrize("side", ["logprobs", "sampler_logprobs"])
def test_a_live_gap_of_200_is_finite_and_counted(recipe, side):
    step = Step(dtype=torch.float32)
    batch = step.micro_batch()
    gap = torch.zeros_like(batch.logprobs)
    gap[:2, 0] = 200
    batch.advantages = torch.tensor([1.0, -1.0] * 4)
    batch = replace(batch, **{side: getattr(batch, side) - gap})
    out = batch.loss(recipe)
    assert out.loss.isfinite()
    assert_finite(step.gradient(out.loss), out.metrics)
    if not (recipe.needs_old_logprobs and side == "logprobs"):
        assert out.metrics["mismatch/clamped_tokens"] == 2
    if not (recipe.needs_old_logprobs and side == "sampler_logprobs"):
        assert not torch.autograd.grad(out.loss, batch.logprobs)[0][:2, 0].any()
        assert out.metrics["loss/clamped_tokens"] == (out.keep[:2, 0].sum() if recipe.shrink_denominator else 2)


@every_recipe
def test_logprobs_that_are_not_finite_on_live_tokens(recipe):
    step = Step()
    batch = step.micro_batch()
    batch.sampler_logprobs[1, :3] = torch.tensor([math.nan, -math.inf, math.inf])
    batch.logprobs = batch.logprobs.index_put((torch.tensor(3), torch.tensor(0)), torch.tensor(-math.inf).double())
    out = batch.loss(recipe)
    assert_finite(step.gradient(out.loss), out.metrics)
    assert not step.gradient(out.loss)[1, :3].any()
    assert out.metrics["mismatch/unusable_tokens"] == 3
    assert out.metrics["mismatch/tokens"] == batch.mask.sum() - 3


@every_recipe
def test_an_empty_mask_gives_a_zero_with_a_gradient_and_the_usual_keys(recipe):
    empty = Step(lengths=(0, 0))
    gradient, metrics = empty.whole(recipe)
    assert not gradient.any()
    assert metrics.keys() == Step().whole(recipe)[1].keys()
    assert all(value == describe(key).neutral for key, value in metrics.items())
    assert all(describe(key).is_healthy(value) for key, value in metrics.items())


@every_recipe
def test_bf16_inputs_are_computed_in_fp32(recipe):
    step = Step(dtype=torch.float32)
    rounded = step.micro_batch().map(torch.Tensor.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        out = rounded.loss(recipe)
    assert_finite(step.gradient(out.loss), out.metrics)
    torch.testing.assert_close(out.loss, rounded.map(torch.Tensor.double).loss(recipe).loss.float())


@every_recipe
def test_the_recipe_knows_whether_a_zero_advantage_has_gradient(recipe):
    step = Step()
    step.advantages[[1, 6]] = 0
    assert recipe.ignores_zero_advantages == (not step.whole(recipe)[0][[1, 6]].any())


@every_recipe
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
def test_no_input_is_written_to(recipe, mask_dtype):
    """Inputs in the dtype of the arithmetic are the ones at risk, since `to` then returns the caller's own tensor."""
    batch = Step(dtype=torch.float32).micro_batch()
    batch = replace(batch, mask=batch.mask.to(mask_dtype), staleness=batch.staleness.float())
    inputs = [x for record in (batch, batch.members) for x in vars(record).values() if torch.is_tensor(x)]
    versions = [x._version for x in inputs]
    out = batch.loss(recipe, replay.totals([batch.counted(recipe)]))
    out.loss.backward()
    for result in (out.weights, out.keep, out.per_token):
        result.zero_()
    assert [x._version for x in inputs] == versions
    assert out.metrics["weight/mean"] > 0


@every_recipe
def test_no_value_is_read_on_the_host(recipe):
    """Meta tensors have no values, so `item`, `nonzero`, boolean indexing or a branch on one would raise."""
    batch = Step(dtype=torch.float32).micro_batch().map(lambda x: x.detach().to("meta").requires_grad_(x.requires_grad))
    for record in (batch, batch.members):
        vars(record).update({name: x.to("meta") for name, x in vars(record).items() if torch.is_tensor(x)})
    batch.loss(recipe, replay.totals([batch.counted(recipe)])).loss.backward()
    assert batch.logprobs.grad.shape == batch.mask.shape


def assert_compiles(recipe, backend):
    torch.compiler.reset()
    step = Step(dtype=torch.float32)
    batch = step.micro_batch().map(lambda x: x.detach().requires_grad_(x.requires_grad))
    totals = replay.totals([batch.counted(recipe)])
    eager, compiled = batch.loss(recipe, totals), torch.compile(batch.loss, fullgraph=True, backend=backend)
    out = compiled(recipe, totals)
    torch.testing.assert_close(*(torch.autograd.grad(each.loss, batch.logprobs) for each in (out, eager)))
    assert dict(out.metrics) == pytest.approx(dict(eager.metrics), rel=1e-4, abs=1e-6)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(recipe, replay.totals([batch.counted(recipe)] * 2))


@pytest.mark.parametrize("name", ["centered_normalised", "penalised"])
def test_traces_as_one_graph(name):
    assert_compiles(RECIPES[name], "eager")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_compiles(name):
    assert_compiles(RECIPES[name], "inductor" if name == "ppo" else "aot_eager")


def test_the_default_call_and_an_inline_recipe_trace_as_one_graph():
    def loss(*tensors):
        recipe = replay.losses.Recipe(objective=replay.losses.DPPO("kl"), reject=[replay.losses.Veto()])
        return replay.policy_loss(*tensors).loss + replay.policy_loss(*tensors, recipe=recipe).loss

    batch = Step().micro_batch().map(torch.Tensor.detach)
    tensors = batch.logprobs, batch.sampler_logprobs, batch.advantages, batch.mask
    assert torch.compile(loss, fullgraph=True, backend="eager")(*tensors) == loss(*tensors)


def test_one_compiled_graph_serves_every_width():
    """Under fullgraph=True, a ninth graph is an error, and micro-batches come in all widths."""

    def tensors(sequences, width):
        logprobs, sampler_logprobs = (-torch.rand(sequences, width) for _ in range(2))
        return logprobs, sampler_logprobs, torch.randn(sequences), torch.ones(sequences, width)

    torch.compiler.reset()
    compiled = torch.compile(replay.policy_loss, fullgraph=True, dynamic=True, backend="eager")
    compiled(*tensors(3, 10))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ((2, 30), (5, 100), (4, 5000)):
            given = tensors(*shape)
            assert dict(compiled(*given).metrics) == pytest.approx(dict(replay.policy_loss(*given).metrics))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)])
def test_tensors_without_elements(shape):
    logprobs = torch.zeros(shape, requires_grad=True)
    recipe = RECIPES["shrinking_sequences"]
    out = replay.policy_loss(
        logprobs, torch.zeros(shape), torch.ones(shape[0]), torch.ones(shape), recipe=recipe, staleness=logprobs
    )
    out.loss.backward()
    assert out.loss == 0
    assert_finite(logprobs.grad, out.metrics)


# Lengths, then each rank's micro-batches.
RANK_SPLITS = {
    "uneven": ((3, 20, 1, 7, 0, 12, 18, 5), [[[0], [1, 2], [3]], [[4, 5, 6, 7]]]),
    "light_and_heavy": ((3, 302), [[[0]], [[1]]]),
    "one_rank_masked": ((9, 12, 0), [[[0, 1]], [[2]]]),
    "one_rank_without_samples": ((9,), [[[0]], []]),
    "all_masked": ((0, 0), [[[0]], [[1]]]),
}


def on_each_rank(rank):
    results = {}
    for split, (lengths, ranks) in RANK_SPLITS.items():
        step = Step(lengths)
        batches = [step.micro_batch(rows) for rows in ranks[rank]]
        for name, recipe in RECIPES.items():
            gradient, metrics = step.accumulate(recipe, batches)
            dist.all_reduce(gradient)
            results[split, name] = gradient / 2, metrics.reduce()

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    mask = torch.full((1, 4), rank == 0)
    logprobs = model(torch.ones(1, 4, 1))[..., 0]
    replay.policy_loss(logprobs, logprobs.detach(), torch.ones(1), mask, totals=replay.totals([mask])).loss.backward()
    results["ddp"] = [parameter.grad.item() for parameter in model.parameters()]

    own = replay.Metrics.mean("only/first", 3, 2) + replay.Metrics.means("layer_*", [1, 2], [1, 1])
    other = replay.Metrics.max("only/second", 7) + replay.Metrics.means("layer_*", [3], [1])
    results["keys"] = (other if rank else own).reduce()
    return results


def test_two_ranks_give_the_gradient_and_metrics_of_one():
    first, second = run_ranks(on_each_rank)
    for split, (lengths, _) in RANK_SPLITS.items():
        step = Step(lengths)
        batch = step.micro_batch()
        for name, recipe in RECIPES.items():
            assert_same(first[split, name], step.whole(recipe, batch))
            assert first[split, name][1] == second[split, name][1]
    assert first["ddp"] == second["ddp"] == [-1, -1]
    assert first["keys"] == second["keys"] == {"only/first": 1.5, "only/second": 7, "layer_00": 2, "layer_01": 2}
