import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import replay
from replay.routing import families
from replay.scoring import check, head_inputs
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences
from tests.routing.remote_code import TomorrowBlock, TomorrowRouter, model_with

LAYOUTS = ["padded", "packed", "shared", "auto"]


@pytest.fixture(scope="module")
def experiences():
    """From other weights, so the routes are not the ones the scored model would choose."""
    return sample_experiences(tiny_model("granitemoe", seed=1))


@pytest.fixture(scope="module")
def model():
    return tiny_model("granitemoe", dtype=torch.float64, logits_scaling=6.0, tie_word_embeddings=True)


def assert_equals_dense(model, batch, **switches):
    layout = switches.pop("layout", "auto")
    actual, expected = replay.score(model, batch, layout=layout, **switches), dense_logprobs(model, batch, **switches)
    # The family normalises and gates in fp32 even in a float64 model.
    torch.testing.assert_close(actual.logprobs, expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(gradients(model, actual.logprobs), gradients(model, expected), atol=1e-6, rtol=0)
    return actual


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("routes", "support"), [(True, True), (True, False), (False, True), (False, False)])
def test_equals_the_dense_float64_reference(model, experiences, layout, routes, support):
    scores = assert_equals_dense(model, replay.collate(experiences), layout=layout, routes=routes, support=support)
    assert scores.metrics["routing/replayed_share"] == routes
    assert scores.metrics["support/replayed_share"] == support
    assert scores.metrics["support/unmatched_share"] == (not support)


def test_an_fp32_model_agrees_with_its_float64_copy(model, experiences):
    batch, single = replay.collate(experiences), copy.deepcopy(model).float()
    logprobs, expected = replay.score(single, batch).logprobs, dense_logprobs(model, batch)
    assert logprobs.dtype == torch.float32
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0, check_dtype=False)
    torch.testing.assert_close(
        gradients(single, logprobs), gradients(model, expected), atol=2e-5, rtol=1e-4, check_dtype=False
    )


def test_rows_of_every_kind_in_one_batch(model, experiences):
    first, second, third, fourth = experiences[:4]
    rows = list(first.support.ids.split(first.support.counts.tolist()))
    rows[0], rows[1] = rows[0][:0], first.tokens[first.prompt_length + 1][None].int()
    gap = torch.arange(second.completion_length) != 1
    head = replay.Support.from_rows([[3, 4]] * third.completion_length, replayed=False)
    aborted = replay.Experience(tokens=[5], prompt_length=1, logprobs=[])
    batch = replay.collate(
        [
            replace(first, support=replay.Support.from_rows(rows)),
            replace(second, action_mask=gap),
            replace(third, support=head, sampling=replay.Sampling(1.3)),
            replace(fourth, support=None, routed_experts=None, sampling=replay.Sampling(0.6)),
        ]
    )
    with pytest.warns(replay.ReplayWarning) as warned:
        scores = assert_equals_dense(model, batch)
    assert ["support was not recorded" in str(w.message) for w in warned] == [True, False]
    assert "--enable-return-routed-experts" in str(warned[1].message)
    assert scores.logprobs[0, 1] == scores.entropy[0, 1] == scores.logprobs[1, 1] == 0
    assert scores.metrics["support/unmatched_share"] == 1 / batch.mask.sum().item()
    assert 0 < scores.metrics["routing/replayed_share"] < 1

    with_aborted = replay.score(model, replay.collate([*batch.experiences, aborted]))
    torch.testing.assert_close(with_aborted.logprobs[:-1], scores.logprobs, atol=1e-6, rtol=0)


def test_members_and_entropy_line_up_with_the_batch(model, experiences):
    batch = replay.collate(experiences)
    scores = replay.score(model, batch, entropy_grad=True)
    members, flat = scores.members, torch.zeros(batch.mask.numel(), dtype=torch.float64)
    torch.testing.assert_close(members.logprobs[members.is_sampled], scores.logprobs[batch.mask])
    torch.testing.assert_close(members.sampler_logprobs[members.is_sampled].float(), batch.sampler_logprobs[batch.mask])
    entropy = flat.index_add(0, members.rows, -members.logprobs.exp() * members.logprobs).view_as(batch.mask)
    torch.testing.assert_close(scores.entropy, entropy)
    expected = gradients(model, entropy)
    torch.testing.assert_close(gradients(model, replay.score(model, batch, entropy_grad=True).entropy), expected)
    assert not replay.score(model, batch).entropy.requires_grad


@pytest.mark.parametrize("layout", LAYOUTS)
def test_routes_and_disagreement_line_up_with_input_ids(model, experiences, layout):
    batch = replay.collate(experiences)
    scores = replay.score(model, batch, layout=layout)
    assert torch.equal(scores.routes.sort().values, batch.routes.sort().values)
    with replay.force_routes(model, batch.routes) as run:
        model(input_ids=batch.input_ids, attention_mask=batch.attention_mask)
    assert scores.route_disagreement.any()
    assert torch.equal(scores.route_disagreement, run.disagreement)


def test_metrics_and_load_balancing_do_not_depend_on_layout_or_split(model, experiences):
    batch = replay.collate(experiences)
    whole = replay.score(model, batch, layout="padded", load_balancing=True)
    expected = gradients(model, whole.load_balancing_loss)
    for layout in LAYOUTS[1:]:
        parts = [replay.score(model, part, layout=layout, load_balancing=True) for part in (batch[:4], batch[4:])]
        assert dict(sum(part.metrics for part in parts)) == pytest.approx(dict(whole.metrics), rel=1e-5)
        losses = torch.cat([part.load_balancing_loss for part in parts])
        torch.testing.assert_close(gradients(model, losses), expected, atol=1e-6, rtol=0)


def test_routes_recorded_in_the_old_policy_pass_hold_after_an_update(experiences):
    model = tiny_model("granitemoe")
    batch = replay.collate([replace(experience, routed_experts=None) for experience in experiences])
    with torch.no_grad():
        old = replay.score(model, batch)
        for name, parameter in model.named_parameters():
            if "router" in name:
                parameter.add_(0.1 * torch.randn_like(parameter))
    later = replay.score(model, batch.with_routes(old.routes))
    assert torch.equal(later.routes, old.routes)
    assert not torch.equal(replay.score(model, batch).routes, old.routes)
    assert later.metrics["routing/replayed_share"] == 1
    assert later.metrics["routing/disagreement"] > 0


@pytest.mark.parametrize("kind", ["one_member_supports", "all_masked"])
def test_nothing_to_learn_still_gives_every_parameter_a_zero_gradient(experiences, kind):
    model, experience = tiny_model("granitemoe", tie_word_embeddings=False), experiences[0]
    completion = experience.tokens[experience.prompt_length :]
    if kind == "all_masked":
        experience = replace(experience, action_mask=torch.zeros_like(completion, dtype=torch.bool))
    else:
        experience = replace(experience, support=replay.Support.from_rows(completion[:, None]))
    scores = replay.score(model, replay.collate([experience]))
    assert len(scores.members.ids) == experience.action_mask.sum()
    scores.logprobs.sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


class TensorShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.seen.add(tuple(result.shape))
        return result


def test_a_recorded_support_never_forms_tokens_by_vocabulary(experiences):
    vocabulary, batch = 50_021, replay.collate(experiences)
    model = tiny_model("granitemoe", vocab_size=vocabulary)
    replay.score(model, batch)  # the checks of a first call do use the whole head
    with TensorShapes() as shapes:
        replay.score(model, batch).logprobs.sum().backward()
    large = {shape for shape in shapes.seen if torch.Size(shape).numel() > 2 * vocabulary}
    assert large == {(vocabulary, model.config.hidden_size)}


def test_the_model_is_left_as_it_was(experiences):
    model, batch = tiny_model("granitemoe", attention_dropout=0.0).train(), replay.collate(experiences)
    before, random_state = model(input_ids=batch.input_ids).logits, torch.get_rng_state()
    attributes = [set(vars(module)) for module in model.modules()]
    replay.score(model, batch)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in model.modules())
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(model(input_ids=batch.input_ids).logits, before)


def test_the_first_calls_checks_do_not_switch_the_models_kernels(monkeypatch, experiences):
    """With `use_kernels=True`, transformers picks forward-only kernels in `train(False)`."""
    model, switches = tiny_model("granitemoe").train(), []
    monkeypatch.setattr(model, "train", lambda mode=True: switches.append(mode))
    replay.score(model, replay.collate(experiences))
    assert switches == []


class SortingRouter(TomorrowRouter):
    def pick(self, scores):
        ids = scores.argsort(descending=True)[:, : self.top_k]
        return scores.gather(1, ids), ids


def test_a_router_that_cannot_be_intercepted_is_scored_without_routes_until_it_is_registered(monkeypatch):
    monkeypatch.setattr(families, "_registered", {})
    model = model_with(lambda: TomorrowBlock(SortingRouter))
    batch = replay.collate(sample_experiences(model_with(TomorrowBlock), lengths=(2, 3)))
    with pytest.warns(replay.ReplayWarning, match="without routes.*not intercepted"):
        scores = replay.score(model, batch, routes=False)
    torch.testing.assert_close(scores.logprobs, batch.sampler_logprobs)
    assert scores.routes is None and scores.metrics["fallback/unseen_routers"] == 1
    for options in ({}, {"routes": False, "load_balancing": True}):
        with pytest.raises(replay.ReplayError, match="not intercepted"):
            replay.score(model, batch, **options)

    def replayable(router, choose, flat):
        scores = (flat @ router.weight.T).sigmoid()
        ids = choose(scores)
        return scores.gather(1, ids), ids

    replay.register_router(SortingRouter, forward=replayable)
    assert torch.equal(replay.score(model, batch, routes=False).routes, batch.routes)


def test_a_dense_model_replays_its_support():
    model = tiny_model("llama", dtype=torch.float64)
    batch = replay.collate(sample_experiences(model))
    scores = assert_equals_dense(model, batch)
    torch.testing.assert_close(scores.logprobs.float(), batch.sampler_logprobs)
    assert scores.routes is None


@pytest.mark.parametrize("layout", ["auto", "packed", "shared"])
def test_a_pack_of_one_slot_with_grouped_key_heads(layout):
    model = tiny_model(num_attention_heads=4, num_key_value_heads=2)
    sample = replay.Experience(tokens=[5, 6], prompt_length=1, logprobs=[-1.0], sampling=replay.Sampling())
    batch = replay.collate([sample, sample] if layout != "packed" else [sample])
    logprobs = replay.score(model, batch, layout=layout).logprobs
    torch.testing.assert_close(logprobs, dense_logprobs(model, batch).float())


def test_a_vocabulary_of_three():
    batch = replay.collate(
        replay.Experience(tokens=[1, 2, token, 0], prompt_length=2, logprobs=[-1, -1], sampling=replay.Sampling())
        for token in range(3)
    )
    assert_equals_dense(tiny_model("granitemoe", dtype=torch.float64, vocab_size=3), batch, layout="shared")


def test_head_inputs_give_the_logits_of_data_that_score_refuses(model, experiences):
    batch = replay.collate([replace(experience, sampling=None, logprob_kind=None) for experience in experiences[:1]])
    with replay.force_routes(model, batch.routes):
        expected = model(input_ids=batch.input_ids).logits[0, experiences[0].prompt_length - 1 : -1]
    torch.testing.assert_close(head_inputs(model, batch).head.logits(), expected.float())


@pytest.mark.parametrize(
    ("other_model", "complaint"),
    [
        (lambda: tiny_model("granitemoe", num_hidden_layers=4), "routes have 3 layers, but the model has 4"),
        (lambda: tiny_model("granitemoe", num_local_experts=4), "out of range for a model with 4 experts"),
        (lambda: tiny_model("granitemoe", vocab_size=64), "outside this model's vocabulary of 64"),
        (lambda: tiny_model("llama"), "no router was found"),
    ],
)
@pytest.mark.parametrize("call", [check, lambda model, data: replay.score(model, replay.collate(data))])
def test_data_from_another_model_is_refused_by_origin(experiences, other_model, complaint, call):
    with pytest.raises(replay.ReplayError, match=f"run.jsonl line 7, sample 2: .*{complaint}"):
        call(other_model(), [replace(experiences[0], origin="run.jsonl line 7, sample 2")])


def test_models_that_are_not_causal_lms_are_refused(model, experiences):
    from transformers import T5Config, T5ForConditionalGeneration

    batch = replay.collate(experiences)
    t5 = T5ForConditionalGeneration(T5Config(vocab_size=128, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2))
    for wrong, complaint in [
        (t5, "encoder-decoder"),
        (model.model, "no language-model head"),
        (model.lm_head, "holds none"),
    ]:
        with pytest.raises(replay.ReplayError, match=complaint):
            replay.score(wrong, batch)


def test_wrong_arguments_are_named(model, experiences):
    batch = replay.collate(experiences)
    with pytest.raises(replay.ReplayError, match="layout must be one of"):
        replay.score(model, batch, layout="flat")
    with pytest.raises(replay.ReplayError, match="with_routes"):
        replay.score(model, batch, routes=batch.routes)
    with pytest.raises(replay.ReplayError, match="collate"):
        replay.score(model, experiences)
