"""Each format gives the same experience for the same sample, and its own quirks are read rightly."""

import copy
import json
import math
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning, Sampling
from tests.rollouts import payloads as p
from tests.rollouts.payloads import CONFIG, NO_SGLANG_MASK, ROUTES, b64, rows_of

CHAT_REQUEST = {"messages": [], **p.SETTINGS}
FLAT = {
    **NO_SGLANG_MASK,
    "output_token_sampling_mask_flat": [7, 4, 9],
    "output_token_sampling_mask_row_lengths": [2, 1],
    "output_token_sampling_logprobs_flat": p.LOGPROBS,
}
FLAT_B64 = {
    **NO_SGLANG_MASK,
    "output_token_sampling_mask_flat_b64": b64([7, 4, 9], "<i4"),
    "output_token_sampling_mask_flat_b64_dtype": "int32",
    "output_token_sampling_mask_row_lengths_b64": b64([2, 1], "<i4"),
    "output_token_sampling_logprobs_flat_b64": b64(np.log([0.75, 0.25, 1]), "<f4"),
    "output_token_sampling_logprobs_flat_b64_dtype": "float32",
}
SLIME = {**NO_SGLANG_MASK, "output_token_logprobs": p.triples(p.COMPLETION, p.LOGPROBS)}
PER_MEMBER = [np.log([0.75, 0.25]).tolist(), [0.0]]
WHOLE_SAMPLES = {
    "vllm": (p.vllm_response(), p.vllm_request()),
    "vllm uint16": (p.vllm_response(routed_experts=p.npy(ROUTES.astype(np.uint16))), p.vllm_request()),
    "vllm int32": (p.vllm_response(routed_experts=p.npy(ROUTES.astype(">i4"))), p.vllm_request()),
    "vllm fortran": (p.vllm_response(routed_experts=p.npy(np.asfortranarray(ROUTES))), p.vllm_request()),
    "vllm nested lists": (p.vllm_response(routed_experts=ROUTES.tolist()), p.vllm_request()),
    "vllm offline": (p.request_output(), SimpleNamespace(n=1, **p.SETTINGS)),
    "vllm offline cumulative": ([p.request_output([7], finish_reason=None), p.request_output()], p.vllm_request()),
    "vllm offline deltas": ([p.request_output([7], finish_reason=None), p.request_output([9], 1)], p.vllm_request()),
    "prime-rl": (p.prime_response(), p.vllm_request()),
    "prime-rl packed logprobs": (
        p.prime_response(compact_logprobs=None, completion_logprobs=p.packed(p.LOGPROBS, "float32")),
        p.vllm_request(),
    ),
    "renderers": (p.renderers_result(), {"sampling_params": p.SETTINGS}),
    "renderers, older": (p.renderers_result(sampler_support=None, sampling_mask=p.MASK), p.SETTINGS),
    "sglang": (p.sglang_item(), p.sglang_request()),
    "sglang per member": (p.sglang_item(output_token_sampling_logprobs=PER_MEMBER), p.sglang_request()),
    "sglang flat": (p.sglang_item(**FLAT), p.sglang_request()),
    "sglang base64": (p.sglang_item(**FLAT_B64), p.sglang_request()),
    "sglang offline": (p.sglang_item(output_token_logprobs=[(-0.5, 7, None), (-0.1, 9, None)]), p.sglang_request()),
    "sglang without output_ids": ({"meta_info": p.sglang_meta(finish_reason="FINISH_LENGTH: 2")}, p.sglang_request()),
    "sglang cumulative": (p.sse(p.sglang_events(incremental=False)), p.sglang_request()),
    "sglang incremental": (p.sse(p.sglang_events(incremental=True)), p.sglang_request()),
    "sglang chat": ({"choices": [p.sglang_chat_choice(meta_info=p.sglang_meta())]}, CHAT_REQUEST),
    "slime": (p.sglang_item(**SLIME, top_p_token_ids=[7, 4, 9], top_p_token_offsets=[0, 2, 3]), p.sglang_request()),
    "slime base64": (
        p.sglang_item(**SLIME, top_p_token_ids=b64([7, 4, 9], "<i4"), top_p_token_offsets=b64([0, 2, 3], "<i4")),
        p.sglang_request(),
    ),
}


def decode_one(response, request=None, **options):
    (experience,) = replay.decode(response, request=request, **{"config": CONFIG, **options})
    return experience


def decode_sglang(**meta):
    return decode_one(p.sglang_item(**meta), p.sglang_request())


@pytest.mark.parametrize("name", WHOLE_SAMPLES)
def test_every_format_gives_the_same_sample(name):
    experience = decode_one(*WHOLE_SAMPLES[name])
    assert (experience.tokens.tolist(), experience.prompt_length) == ([11, 12, 13, 7, 9], 3)
    assert experience.logprobs.tolist() == pytest.approx(p.LOGPROBS)
    assert experience.routed_experts.dtype == torch.int16
    assert np.array_equal(experience.routed_experts, ROUTES)
    assert experience.support.replayed
    assert [sorted(row) for row in rows_of(experience.support)] == p.MASK
    if experience.support.logprobs is not None:
        members = dict(zip(experience.support.ids.tolist(), experience.support.logprobs.exp().tolist(), strict=True))
        assert members == pytest.approx({4: 0.25, 7: 0.75, 9: 1.0})
    assert (experience.sampling, experience.logprob_kind) == (Sampling(0.7, 5, 0.9), "processed")
    assert (experience.finish_reason, experience.weight_versions) == ("length", (("step-3", 0, 2),))
    assert experience.engine == ("sglang" if name.startswith(("sglang", "slime")) else "vllm")


@pytest.mark.parametrize("name", ["prime-rl", "renderers", "sglang per member", "sglang base64"])
def test_member_logprobs_are_kept(name):
    assert decode_one(*WHOLE_SAMPLES[name]).support.logprobs.isfinite().all()


def test_decoding_leaves_its_input_alone():
    events = p.sglang_events(incremental=True)
    before = copy.deepcopy(events)
    decode_one(events, p.sglang_request())
    assert events == before


def test_a_list_of_responses_takes_a_list_of_requests():
    requests = [p.vllm_request(), p.vllm_request([1, 2, 3], temperature=1.3)]
    experiences = replay.decode([p.vllm_response(), p.vllm_response()], request=requests)
    assert [(each.tokens[0], each.sampling.temperature) for each in experiences] == [(11, 0.7), (1, 1.3)]
    with pytest.raises(ReplayError, match="2 requests for 1 responses"):
        replay.decode(p.vllm_response(), request=requests)


def with_candidates(rows, **changes):
    response = p.vllm_response(**changes)
    for entry, row in zip(response["choices"][0]["logprobs"]["content"], rows, strict=True):
        entry["top_logprobs"] = [{"token_id": token, "logprob": logprob} for token, logprob in row.items()]
    return decode_one(response, p.vllm_request())


def test_top_logprobs_fill_in_the_members_of_a_mask():
    experience = with_candidates([{7: -0.25, 4: -1.5}, {9: 0.0, 1: -9999.0}], sampling_mask=[[4, 5, 7], [9]])
    assert experience.support.logprobs.nan_to_num(99).tolist() == [-1.5, 99, -0.25, 0.0]


@pytest.mark.parametrize(("rank", "head"), [(2, [[1, 7], [9, 3]]), (5, [[1], [9]])])
def test_a_head_is_whole_when_every_sampled_token_ranks_in_it(rank, head):
    logprobs = p.entries(p.COMPLETION, [-2.0, -1.0])
    logprobs["content"][0]["rank"], logprobs["content"][1]["rank"] = rank, 1
    experience = with_candidates([{7: -2.0, 1: -1.0}, {9: -1.0, 3: -2.0}], logprobs=logprobs, sampling_mask=None)
    assert rows_of(experience.support) == head


def test_a_head_does_not_depend_on_the_sampled_token():
    uncut = with_candidates([{7: -5.0, 1: -1.0, 2: -2.0}, {9: 0.0, 3: -9999.0}], sampling_mask=None)
    assert (rows_of(uncut.support), uncut.support.replayed, uncut.logprob_kind) == ([[1, 2], [9]], False, None)
    cut = with_candidates([{7: -5.0, 1: -1.0, 2: -2.0}, {9: -2.0, 3: -1.0, 4: -2.0}], sampling_mask=None)
    assert rows_of(cut.support) == [[1, 2], [3]]


def test_compact_logprobs_without_a_mask_are_a_head():
    rows, logprobs = [[7, 1, 2, 3, 5], [9, 9, 1, 2, 3]], [[-6, -1, -2, -3, -4], [-0.5, -0.5, -9999, -9999, -9999]]
    response = p.prime_response(sampling_mask=None, compact_logprobs=p.compact(rows, logprobs, num_top_logprobs=4))
    experience = decode_one(response, p.vllm_request())
    assert experience.logprobs.tolist() == [-6, -0.5]
    assert (rows_of(experience.support), experience.support.replayed) == ([[1, 2], [9]], False)
    assert experience.logprob_kind is None


def test_a_renderers_head_stays_a_head_even_without_the_sampled_token():
    head = p.sampler_support([[1, 2], [3]], [[-1.0, -2.0], [-0.5]], replayed=False)
    experience = decode_one(p.renderers_result(sampler_support=head))
    assert (rows_of(experience.support), experience.support.replayed) == ([[1, 2], [3]], False)
    assert (experience.sampling, experience.logprob_kind) == (None, None)


def test_echo_with_ids_only_in_token_strings():
    tokens = [f"token_id:{token}" for token in p.PROMPT + p.COMPLETION]
    choice = {"finish_reason": "stop", "logprobs": {"tokens": tokens, "token_logprobs": [None, -5, -6, -1, -2]}}
    request = {"prompt": [p.PROMPT], "echo": True, **p.SETTINGS}
    experience = decode_one({"object": "text_completion", "choices": [choice]}, request)
    assert (experience.tokens.tolist(), experience.logprobs.tolist()) == ([11, 12, 13, 7, 9], [-1, -2])


def test_offline_prompt_routes_held_apart_come_first():
    output = p.request_output(prompt_routed_experts=ROUTES[:3])
    output.outputs[0].routed_experts = ROUTES[3:]
    assert np.array_equal(decode_one(output).routed_experts, ROUTES)


@pytest.mark.parametrize("start", [1, 3])
def test_routes_from_an_offset_leave_earlier_rows_unrecorded(start):
    expected = np.concatenate([np.full((start, 3, 2), -1), ROUTES[start:]])
    vllm_request = p.vllm_request(routed_experts_prompt_start=start)
    for response, request in [
        (p.vllm_response(routed_experts=p.npy(ROUTES[start:])), vllm_request),
        (p.prime_response(routed_experts=p.packed(ROUTES[start:], "uint16", start=start)), p.vllm_request()),
        (p.sglang_item(routed_experts=b64(ROUTES[start:], "<i4")), p.sglang_request(routed_experts_start_len=start)),
    ]:
        assert np.array_equal(decode_one(response, request).routed_experts, expected)


def test_sglang_start_of_minus_one_gives_one_row_per_completion_token():
    item = p.sglang_item(routed_experts=b64(ROUTES[2:], "<i4"))
    routes = decode_one(item, p.sglang_request(routed_experts_start_len=-1)).routed_experts
    assert (routes[:2] == -1).all()
    assert np.array_equal(routes[2:], ROUTES[2:])


def test_sglang_logprobs_without_a_mask_come_before_truncation():
    experience = decode_sglang(**NO_SGLANG_MASK)
    assert experience.logprobs.tolist() == pytest.approx(p.UNTRUNCATED_LOGPROBS)
    assert experience.logprob_kind == "tempered"
    assert decode_sglang(output_token_sampling_logprobs=None).logprob_kind == "tempered"
    assert decode_one(p.sglang_item(**NO_SGLANG_MASK), p.sglang_request(), logprob_kind="raw").logprob_kind == "raw"


@pytest.mark.parametrize(
    "top",
    [
        {"output_top_logprobs": [p.triples([7, 1], [-1, -2]), p.triples([2, 3], [-1, -3])]},
        {"output_top_logprobs_idx_flat": [7, 1, 2, 3], "output_top_logprobs_val_flat": [-1, -2, -1, -3]},
        {
            "output_top_logprobs_idx_flat_b64": b64([7, 1, 2, 3], "<i4"),
            "output_top_logprobs_val_flat_b64": b64([-1, -2, -1, -3], "<f4"),
        },
    ],
)
def test_sglang_top_logprobs_are_a_head(top):
    head = decode_sglang(**NO_SGLANG_MASK, **top, output_top_logprobs_shape=[2, 2]).support
    assert (rows_of(head), head.logprobs.tolist(), head.replayed) == ([[7, 1], [2, 3]], [-1, -2, -1, -3], False)


def test_sglang_batches_pair_each_sample_with_its_own_prompt_and_settings():
    params = [{"n": 2, "temperature": 0.5}, {"n": 2, "temperature": 1.5}]
    request = {"input_ids": [p.PROMPT, [1, 2, 3]], "sampling_params": params}
    plain = replay.decode(json.dumps([p.sglang_item()] * 4), request=request, config=CONFIG)
    assert [(each.tokens[0], each.sampling.temperature) for each in plain] == [(11, 0.5)] * 2 + [(1, 1.5)] * 2
    assert replay.collate(plain).groups.tolist() == [0, 0, 1, 1]
    events = [{**event, "index": index} for event in p.sglang_events(incremental=True) for index in (3, 1, 0, 2)]
    p.assert_same(replay.decode(p.sse(events), request=request, config=CONFIG), plain)


def test_sglang_chat_and_completions_with_sglext():
    shared = {"sglext": {"routed_experts": b64(ROUTES, "<i4")}, "metadata": p.sglang_meta()}
    logprobs = {"tokens": ["a", "b"], "token_logprobs": p.UNTRUNCATED_LOGPROBS}
    completion = p.sglang_chat_choice(response_token_ids=None, token_ids=p.COMPLETION, logprobs=logprobs)
    del completion["message"]
    for kind, choice in [("chat.completion", p.sglang_chat_choice()), ("text_completion", completion)]:
        experience = decode_one({"object": kind, "choices": [choice], **shared}, CHAT_REQUEST)
        assert experience.tokens.tolist() == [11, 12, 13, 7, 9]
        assert np.array_equal(experience.routed_experts, ROUTES)
        assert (experience.engine, experience.logprob_kind) == ("sglang", "tempered")
        assert experience.weight_versions == (("step-3", 0, 2),)


@pytest.mark.parametrize("framed", [False, True])
def test_sglang_chat_stream_takes_ids_from_its_late_chunk(framed):
    def chunk(logprob, finish_reason=None):
        logprobs = {"content": [{"token": "x", "logprob": logprob}]}
        return {"id": "c", "choices": [{"delta": {}, "logprobs": logprobs, "finish_reason": finish_reason}]}

    ids, routes = {"input_ids": p.PROMPT, "output_ids": [p.COMPLETION]}, {"routed_experts": b64(ROUTES, "<i4")}
    late = {"id": "c", "choices": [], "sglext": routes if framed else routes | ids}
    text = p.sse([chunk(-1), chunk(-2, "stop"), late], done=False)
    text += f"event: sglext_ids\ndata: {json.dumps(ids)}\n\n" * framed + "data: [DONE]\n\n"
    experience = decode_one(text, CHAT_REQUEST)
    assert (experience.tokens.tolist(), experience.logprobs.tolist()) == ([11, 12, 13, 7, 9], [-1, -2])
    assert np.array_equal(experience.routed_experts, ROUTES)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ({"type": "stop", "matched": 9}, ("stop", 9)),
        ({"type": "stop", "matched": "</a>"}, ("stop", "</a>")),
        ({"type": "abort", "message": "paused"}, ("abort", None)),
        ("FINISH_MATCHED_TOKEN: 9", ("stop", None)),
        ("FINISH_ABORT", ("abort", None)),
    ],
)
def test_sglang_finish_reasons(reason, expected):
    experience = decode_sglang(finish_reason=reason)
    assert (experience.finish_reason, experience.stop_reason) == expected
    assert experience.action_mask.all()


def test_an_abort_before_the_first_token_is_an_empty_sample():
    lost = {"output_ids": [], "meta_info": {"finish_reason": {"type": "abort"}, "routed_experts": ""}}
    vllm = {"choices": [{"token_ids": [], "finish_reason": "abort", "logprobs": None}, p.vllm_choice(index=1)]}
    for response, request in [(lost, p.sglang_request(return_routed_experts=True)), (vllm, p.vllm_request())]:
        experiences = replay.decode(response, request=request, config=CONFIG, require=["routes", "support"])
        assert (experiences[0].completion_length, experiences[0].finish_reason) == (0, "abort")
        assert not replay.collate(experiences).mask[0].any()


@pytest.mark.parametrize(
    "config",
    [
        {"text_config": {"num_hidden_layers": 3, "top_k_experts": 2, "num_experts": 8}},
        {"num_hidden_layers": 3, "moe_topk": [1, 2, 2], "n_routed_experts": 8},
        {"n_layers": 3, "ffn_config": {"moe_top_k": 2, "moe_num_experts": 8}},
        SimpleNamespace(get_text_config=lambda: CONFIG),
    ],
)
def test_configs_spell_the_route_shape_in_many_ways(config):
    assert np.array_equal(decode_one(p.sglang_item(), p.sglang_request(), config=config).routed_experts, ROUTES)


def test_settings_come_from_the_request_first_and_the_argument_second():
    bare = {**p.vllm_response(sampling_mask=None), "prompt_token_ids": p.PROMPT}
    assert (decode_one(bare).sampling, decode_one(bare).logprob_kind) == (None, None)
    assert decode_one(bare, {"sampling_params": {}}).logprob_kind == "processed"
    request = {"temperature": 0.5, "extra_body": {"top_k": -1, "logit_bias": {"7": 2}}}
    merged = decode_one(bare, request, sampling=Sampling(1.0, 20, 0.8)).sampling
    assert merged == Sampling(0.5, None, 0.8, logit_bias={7: 2.0})
    assert decode_one(bare, p.vllm_request(temperature=0.001)).sampling.temperature == 0.01


def test_trinity_experiences_are_read_by_their_attributes():
    pixels = {"pixel_values": torch.ones(2, 3)}
    source = p.trinity_experience(action_mask=torch.tensor([False, True]), multi_modal_inputs=pixels)
    experience, cut = replay.decode([source, p.trinity_experience(truncate_status="response_truncated")])
    assert (experience.tokens.tolist(), experience.action_mask.tolist()) == ([11, 12, 13, 7, 9], [False, True])
    assert np.array_equal(experience.routed_experts, ROUTES)
    assert (experience.reward, experience.group, experience.info) == (1.0, "4/2", {"answer": "42"})
    assert torch.equal(experience.multi_modal_inputs["pixel_values"], pixels["pixel_values"])
    assert (experience.logprob_kind, experience.finish_reason, cut.finish_reason) == (None, None, "length")


def test_trinitys_dummy_for_an_overlong_prompt_loses_its_invented_routes():
    dummy = decode_one(p.trinity_experience(truncate_status="prompt_truncated"))
    assert dummy.routed_experts is None
    assert not dummy.action_mask.any()


def test_media_travel_with_the_experience():
    placeholders = {"image": [{"offset": 1, "length": 2, "is_embed": [True, False]}]}
    pixels = {"pixel_values": torch.arange(6.0).view(2, 3)}
    response = {**p.vllm_response(), "prompt_token_ids": p.PROMPT, "mm_placeholders": placeholders}
    media = SimpleNamespace(mm_items={"image": [{"pixel_values": row[None]} for row in pixels["pixel_values"]]})
    for experience in [
        decode_one(response, {**p.vllm_request([11, 12]), "multi_modal_inputs": pixels}),
        decode_one(p.renderers_result(mm_placeholders=placeholders, multi_modal_data=media)),
    ]:
        assert experience.prompt_length == 3
        assert experience.placeholders == {"image": ((1, 2, (True, False)),)}
        assert torch.equal(experience.multi_modal_inputs["pixel_values"], pixels["pixel_values"])


def test_prompt_embeddings_travel_with_the_experience():
    embeds = torch.randn(3, 4)
    mixed = {"prompt_embeds": embeds, "is_token_ids": [True, False, True]}
    experience = decode_one(p.request_output(prompt_token_ids=[11, 0, 13]), mixed)
    assert torch.equal(experience.prompt_embeds, embeds)
    assert experience.is_token_ids.tolist() == [True, False, True]
    assert torch.equal(decode_one(p.sglang_item(), {"input_embeds": embeds.tolist()}).prompt_embeds, embeds)


@pytest.mark.parametrize("value", [None, math.nan, -math.inf, -9999.0])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_unusable_logprob_masks_its_token_and_is_counted(engine, value):
    if engine == "vllm":
        response, request = p.vllm_response(logprobs=p.entries(p.COMPLETION, [value, -0.5])), p.vllm_request()
    else:
        response, request = p.sglang_item(output_token_sampling_logprobs=[value, -0.5]), p.sglang_request()
    with pytest.warns(ReplayWarning, match="masked out and counted"):
        experience = decode_one(json.dumps(response), request)
    assert experience.logprobs[0].isnan()
    assert (experience.action_mask.tolist(), experience.unusable_logprobs) == ([False, True], 1)
    batch = replay.collate([experience])
    assert batch.mask.tolist() == [[False, True]]
    assert batch.sampler_logprobs.isfinite().all()


def test_lists_of_sglang_results_and_of_http_responses_pair_with_their_requests():
    prompts = [p.PROMPT, [1, 2, 3]]
    requests = [p.sglang_request(input_ids=prompt) for prompt in prompts]
    http = httpx.Response(200, json=[p.sglang_item()] * 2)
    for responses, owners in [([p.sglang_item()] * 2, [11, 1]), ([http, http], [11, 11, 1, 1])]:
        experiences = replay.decode(responses, request=requests, config=CONFIG)
        assert [each.tokens[0] for each in experiences] == owners
        assert experiences[-1].origin == f"sample {len(owners) - 1}"
    assert len(replay.decode([http, http], request=requests[0], config=CONFIG)) == 4


def test_the_choices_of_an_sglang_chat_stream_each_have_their_own_id():
    def chunk(index, finish_reason=None):
        logprobs = {"content": [{"token": "x", "logprob": -1 - index}]}
        choice = {"index": index, "delta": {}, "logprobs": logprobs, "finish_reason": finish_reason}
        return {"id": f"rid-{index}", "choices": [{**choice, "matched_stop": None}]}

    late = {"id": "rid-1", "choices": [], "sglext": {"input_ids": p.PROMPT, "output_ids": [[7, 9], [5, 6]]}}
    experiences = replay.decode([chunk(1), chunk(0), chunk(0, "stop"), chunk(1, "stop"), late], request=CHAT_REQUEST)
    assert [(each.tokens[3:].tolist(), each.logprobs.tolist()) for each in experiences] == [
        ([7, 9], [-1, -1]),
        ([5, 6], [-2, -2]),
    ]


def test_a_cumulative_output_may_repeat_a_choice_that_has_ended():
    steps = [p.request_output([7], finish_reason=None, finished=False), p.request_output(finished=True)]
    for step in steps:
        step.outputs.append(SimpleNamespace(**{**vars(p.request_output().outputs[0]), "index": 1}))
    assert [each.tokens[3:].tolist() for each in replay.decode(steps)] == [[7, 9], [7, 9]]


def test_an_empty_abort_is_not_merged_into_an_earlier_response_with_its_id():
    aborted = {"request_id": "a1", "choices": [{"token_ids": [], "finish_reason": "abort"}]}
    experiences = replay.decode([p.vllm_response(), aborted], request=p.vllm_request())
    assert [(each.completion_length, each.finish_reason) for each in experiences] == [(2, "length"), (0, "abort")]


def test_an_experience_passes_through_whole():
    given = p.experience(sampling=Sampling(0.7), finish_reason="stop")
    p.assert_same(replay.decode([given]), [given])
    assert (decode_one(given, logprob_kind="raw").logprob_kind, given.logprob_kind) == ("raw", None)


def test_an_sglang_chat_stream_that_left_out_a_logprob_names_the_cure():
    choice = {"delta": {}, "logprobs": {"content": [{"token": "x", "logprob": -1}]}, "finish_reason": "stop"}
    late = {"id": "c", "choices": [], "sglext": {"input_ids": p.PROMPT, "output_ids": [p.COMPLETION]}}
    with pytest.raises(replay.ReplayError, match=r"1 logprobs for 2.*adds no text.*Use /generate"):
        replay.decode([{"id": "c", "choices": [choice]}, late], request=CHAT_REQUEST)
