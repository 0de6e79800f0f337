import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch

import replay
from replay import Experience, ReplayError, ReplayWarning, Sampling, Support
from replay.rollouts import WeightSpan
from tests.rollouts.payloads import ROUTES, assert_same, experience, routes_of, rows_of, vllm_request, vllm_response


def long_experience(tokens, prompt_length=1, **changes):
    tokens = np.asarray(tokens)
    completion = tokens[prompt_length:]
    return Experience(
        tokens=tokens,
        prompt_length=prompt_length,
        logprobs=-completion / 100,
        routed_experts=routes_of(tokens[:-1]),
        support=Support(completion, np.ones_like(completion)),
        **changes,
    )


def test_sampling_is_hashable_and_has_one_spelling_of_off():
    assert {Sampling(1, -1), Sampling(1.0, 0, 1), Sampling(logit_bias={"4": 0})} == {Sampling()}
    assert dict(Sampling(logit_bias={"4": -2}).logit_bias) == {4: -2.0}
    assert [Sampling(**s).truncates for s in ({}, {"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1})] == [False, *[True] * 3]
    assert (Sampling(0).greedy, Sampling(0.01).greedy, Sampling(0.5, 5).reweights) == (True, False, False)
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        assert Sampling(**{name: 0.5}).reweights


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": "1"}, {"top_p": 0}, {"top_k": 2.5}, {"logit_bias": {"a": 1}}]
)
def test_impossible_settings_are_refused(setting):
    with pytest.raises(ReplayError, match=next(iter(setting))):
        Sampling(**setting)


def test_supports_slice_and_concatenate_by_row():
    support = Support.from_rows([[5, 1], [], torch.tensor([2]), [3, 4]], [[-1, -2], [], [0], [-3, -4]])
    assert (rows_of(support[1:]), support[-1:].logprobs.tolist(), len(support[3:1])) == ([[], [2], [3, 4]], [-3, -4], 0)
    joined = Support.concat([support[:1], Support.empty(1), Support.from_rows([torch.tensor([9])])])
    assert (rows_of(joined), joined.logprobs.nan_to_num(1).tolist()) == ([[5, 1], [], [9]], [-1, -2, 1])
    assert (joined.ids.dtype, joined.counts.dtype, joined.logprobs.dtype) == (torch.int32, torch.int32, torch.float32)
    assert joined.replayed
    assert not Support.concat([support, Support([1], [1], replayed=False)]).replayed
    assert Support([1], [1], torch.zeros(1, dtype=torch.float64)).logprobs.dtype == torch.float64


def test_lists_arrays_and_tensors_give_the_same_experience():
    from_lists = experience(logprobs=[-0.5, 0], routed_experts=ROUTES.tolist(), action_mask=[1, 0], reward=1, group=2)
    from_tensors = experience(
        tokens=torch.tensor([11, 12, 13, 7, 9], dtype=torch.int32),
        prompt_length=np.int64(3),
        logprobs=torch.tensor([-0.5, 0], dtype=torch.bfloat16, requires_grad=True),
        routed_experts=torch.from_numpy(ROUTES.astype(np.uint16)),
        action_mask=torch.tensor([1.0, 0.0]),
        reward=torch.tensor(1.0),
        group=np.int32(2),
    )
    assert_same([from_tensors, dataclasses.replace(from_lists)], [from_lists] * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_length": 0}, "prompt_length must be"),
        ({"prompt_length": 6}, "prompt_length is 6"),
        ({"logprobs": [-1.0] * 5}, "logprobs has 5 entries for 2"),
        ({"logprobs": None}, "logprobs are missing"),
        ({"action_mask": [1, 2]}, "only 0 and 1"),
        ({"routed_experts": ROUTES[:3]}, "3 rows, but 5 tokens need 4"),
        ({"routed_experts": ROUTES.astype(np.int64) + 2**16}, "outside 0 to 32767"),
        ({"routed_experts": [[[-1, 3]]] * 4}, r"row 0, layer 0 is \[-1, 3\]"),
        ({"support": [[7], [9]]}, "Support.from_rows"),
        ({"support": Support.from_rows([[7], [8]])}, "token 1.*outside its recorded support"),
        ({"logprob_kind": "processed_logprobs"}, "one of 'raw', 'tempered', 'processed'"),
        ({"reward": "1"}, "reward must be a number"),
        ({"weight_versions": [("a", 0, 2), ("b", 1, 2)]}, "without overlap"),
        ({"placeholders": {"image": [(4, 2)]}}, "positions 4 to 5 of only 5"),
        ({"prompt_embeds": torch.zeros(5, 4)}, r"prompt_embeds must be \[3"),
        ({"is_token_ids": [1, 0, 1]}, "pass them as prompt_embeds"),
    ],
)
def test_replace_validates_and_quotes_the_origin(changes, message):
    with pytest.raises(ReplayError, match=f"^a.jsonl line 3: .*{message}"):
        dataclasses.replace(experience(origin="a.jsonl line 3"), **changes)


@pytest.mark.parametrize(("layers", "top_k", "dtype"), [(48, 8, np.uint8), (5, 3, np.int16), (7, 6, np.uint16)])
def test_a_repeated_expert_is_found_in_any_pair_of_slots_and_any_block(layers, top_k, dtype):
    rows, chance = 300_000 // (layers * top_k), np.random.default_rng(0)
    # Few experts, so that neighbouring rows often hold the same id, which is no repeat.
    routes = chance.random((rows, layers, top_k + 1)).argsort(axis=-1)[..., :top_k].astype(dtype)
    given = {"tokens": np.ones(rows + 1, int), "prompt_length": rows + 1, "logprobs": []}
    Experience(**given, routed_experts=routes)
    for low, high in zip(*np.triu_indices(top_k, 1), strict=True):
        row, layer = chance.choice([0, rows - 1, chance.integers(rows)]), chance.choice([0, 1, layers - 1])
        broken = routes.copy()
        broken[row, layer, high] = broken[row, layer, low]
        with pytest.raises(ReplayError, match=f"row {row}, layer {layer} is"):
            Experience(**given, routed_experts=broken)


def test_with_one_expert_per_token_zero_is_an_ordinary_id():
    assert not experience(routed_experts=np.zeros((4, 2, 1), int)).routed_experts.any()


def test_truncating_cuts_everything_together():
    spans = [("1", 0, 2), ("2", 2, 5), ("3", 5, 8)]
    whole = long_experience(range(10, 20), 2, weight_versions=spans, finish_reason="stop", stop_reason=19)
    expected = long_experience(range(10, 16), 2, weight_versions=[("1", 0, 2), ("2", 2, 4)], finish_reason="length")
    assert_same([whole.truncate(6), whole.truncate(10)], [expected, whole])
    with pytest.raises(ReplayError, match="prompt alone has 2"):
        whole.truncate(1)
    with pytest.raises(ReplayError, match="cut a placeholder"):
        dataclasses.replace(whole, placeholders={"image": [(5, 3)]}).truncate(6)


def test_a_million_tokens_decode_and_survive_saving(tmp_path):
    prompt = np.arange(1, 2**20 - 1)
    routes = routes_of(np.arange(2**20 - 1), layers=1).astype(np.uint8)
    decoded = replay.decode(vllm_response(routed_experts=routes), request={**vllm_request(), "token_ids": prompt})
    replay.save(decoded, tmp_path)
    assert len(decoded[0].tokens) == 2**20
    assert_same(replay.load(tmp_path), decoded)


def test_collate_pads_on_the_right_in_the_order_given():
    short, long = long_experience([5, 6, 7], 2, reward=1.0), long_experience([1, 2, 3, 4], action_mask=[1, 0, 1])
    batch = replay.collate(iter([short, long]))
    assert torch.equal(batch.sampler_logprobs, torch.tensor([[-0.07, 0, 0], [-0.02, 0, -0.04]]))
    assert batch.mask.tolist() == [[True, False, False], [True, False, True]]
    assert batch.rewards.nan_to_num(-1).tolist() == [1, -1]
    assert batch.input_ids.tolist() == [[5, 6, 7, 0], [1, 2, 3, 4]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]
    has_route = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]], dtype=torch.bool)
    assert np.array_equal(batch.routes[has_route], routes_of(batch.input_ids[has_route]))
    assert (batch.routes[~has_route] == -1).all()


def test_groups_follow_labels_or_else_prompts():
    labelled = [experience(group=group) for group in ("b", 1, "1", "b")]
    unlabelled = [long_experience(tokens) for tokens in ([1, 2], [3, 2], [1, 4])]
    assert replay.collate(labelled + unlabelled).groups.tolist() == [0, 1, 2, 0, 3, 4, 3]


def test_a_micro_batch_keeps_its_groups_and_carries_only_its_own_tokens():
    batch = replay.collate([long_experience(range(1, 20_000)), long_experience([5, 6, 7]), long_experience([8, 9])])
    assert batch.routes.shape == (3, 19_999, 3, 2)
    for micro in (batch[1:], batch[[1, -1]], batch[torch.tensor([False, True, True])]):
        assert (micro.groups.tolist(), micro.mask.shape) == ([1, 2], (2, 2))
        assert (micro.routes.shape, micro.routes.dtype) == ((2, 3, 3, 2), torch.int16)
        assert len(pickle.dumps(micro)) < 10_000
    assert len(pickle.dumps(batch.experiences[0].truncate(5))) < 5_000


def test_moving_a_batch_leaves_its_experiences_on_the_host():
    batch = replay.collate([experience(), experience()]).to("meta")[:1]
    tensors = (batch.sampler_logprobs, batch.mask, batch.rewards, batch.groups, batch.input_ids, batch.routes)
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert batch.experiences[0].tokens.device.type == "cpu"


def test_with_routes_replaces_the_record():
    batch = replay.collate([experience(routed_experts=None), long_experience([5, 6])])
    with pytest.warns(ReplayWarning, match="no routes.*--enable-return-routed-experts"):
        assert (batch.routes[0] == -1).all()
    own = torch.from_numpy(routes_of(batch.input_ids, shift=9)).view(2, 5, 3, 2)
    replayed = batch.with_routes(own)
    assert np.array_equal(replayed.experiences[1].routed_experts, routes_of([5], shift=9))
    assert torch.equal(replayed.routes[0, :4].long(), own[0, :4])
    assert batch.experiences[0].routed_experts is None
    with pytest.raises(ReplayError, match=r"must be \[2, 5"):
        batch.with_routes(own[:, :4])


def test_batches_that_make_no_sense_are_refused():
    with pytest.raises(ReplayError, match="at least one"):
        replay.collate([])
    with pytest.raises(ReplayError, match="flatten"):
        replay.collate([replay.decode(json.dumps(vllm_response()), request=vllm_request())])
    with pytest.raises(ReplayError, match=r"Sample 1.*one model"):
        _ = replay.collate([experience(), experience(routed_experts=ROUTES[:, 1:])]).routes


def test_staleness_counts_from_the_number_that_ends_a_label():
    assert [WeightSpan(label, 0, 1).step for label in ("default", "12", "step-12", "run2/ckpt_012", "v12")] == [0] + [
        12
    ] * 4
    batch = replay.collate([long_experience(range(5), weight_versions=[("default", 0, 1), ("step-3", 2, 4)])])
    assert batch.staleness(5).tolist() == [[5, 0, 2, 2]]
    with pytest.warns(ReplayWarning, match="newer than the current"):
        assert batch.staleness(2).tolist() == [[2, 0, 0, 0]]
    with pytest.warns(ReplayWarning, match="no weight versions"):
        assert not replay.collate([experience()]).staleness(5).any()
    with pytest.raises(ReplayError, match="does not end in a step number"):
        replay.collate([experience(weight_versions=[("9f3a21", 0, 2)])]).staleness(5)
