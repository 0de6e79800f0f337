"""Every real capture, against a reading of it that shares no code with the decoder."""

import base64
import io
import json
import lzma
from collections import defaultdict

import numpy as np
import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning, Sampling
from tests.models import GRANITE_ROLLOUTS
from tests.rollouts.captures import capture, capture_names
from tests.rollouts.payloads import assert_same, rows_of

GRANITE_CONFIG = {"num_hidden_layers": 24, "num_experts_per_tok": 8, "num_local_experts": 32}
SERVER_ERROR = "error 500.*--return-sampling-mask needs temperature and top_k"
REFUSED = {
    "mask/chat_greedy": SERVER_ERROR,
    "mask/chat_t1.0_notrunc": SERVER_ERROR,
    "mask/generate_greedy": SERVER_ERROR,
    "mask/generate_t0.7_notrunc": SERVER_ERROR,
    "mask/generate_t1.0_notrunc": SERVER_ERROR,
    "mask/generate_top_p_only": SERVER_ERROR,
    "mask/generate_prompt_start_too_big": "error 400.*routed_experts_prompt_start must be between",
    "mask/chat_no_token_ids": "sample 0.*no token ids.*return_token_ids",
    "mask/generate_no_logprobs": 'sample 0.*no logprobs.*"logprobs": 0',
}


def decode_capture(name, **options):
    request, response = capture(name)
    return replay.decode(response, request=request, **options)


def read_plainly(request, events):
    samples = defaultdict(lambda: {"tokens": [], "logprobs": [], "mask": [], "prompt": request.get("token_ids")})
    for event in events:
        for choice in event["choices"]:
            sample, logprobs = samples[choice["index"]], choice["logprobs"] or {}
            sample["prompt"] = choice.get("prompt_token_ids") or event.get("prompt_token_ids") or sample["prompt"]
            sample["tokens"] += choice.get("token_ids") or []
            sample["logprobs"] += logprobs.get("token_logprobs") or [e["logprob"] for e in logprobs.get("content", [])]
            sample["mask"] += choice.get("sampling_mask") or []
            sample |= {name: choice.get(name) for name in ("finish_reason", "stop_reason", "routed_experts")}
    return [samples[index] for index in sorted(samples)]


def assert_matches(experiences, request, events):
    settings = request.get("sampling_params", request)
    samples = read_plainly(request, events)
    assert len(experiences) == len(samples)
    for experience, sample in zip(experiences, samples, strict=True):
        assert experience.tokens.tolist() == sample["prompt"] + sample["tokens"]
        assert experience.prompt_length == len(sample["prompt"])
        assert experience.logprobs.tolist() == sample["logprobs"][-len(sample["tokens"]) :]
        assert experience.action_mask.all()
        assert (experience.finish_reason, experience.stop_reason) == (sample["finish_reason"], sample["stop_reason"])
        assert experience.engine == "vllm"
        for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
            assert getattr(experience.sampling, name) == settings.get(name, getattr(Sampling(), name))
        has_mask = experience.support is not None and experience.support.replayed
        assert (rows_of(experience.support) if has_mask else []) == sample["mask"]
        neutral = settings["temperature"] == 1 and "top_k" not in settings
        assert experience.logprob_kind == ("processed" if has_mask or neutral else None)
        if sample["routed_experts"] is None:
            assert experience.routed_experts is None
            continue
        start = settings.get("routed_experts_prompt_start", 0)
        assert (experience.routed_experts[:start] == -1).all()
        routes = np.load(io.BytesIO(base64.b64decode(sample["routed_experts"])))
        assert np.array_equal(experience.routed_experts[start:], routes)


def test_all_83_pairs_are_here():
    assert len(capture_names()) == 83
    assert set(REFUSED) < set(capture_names())


@pytest.mark.parametrize("name", [name for name in capture_names() if name not in REFUSED])
def test_capture_decodes_from_bytes_text_and_parsed_events(name):
    request, response = capture(name)
    events = [json.loads(line.removeprefix(b"data: ")) for line in response.splitlines() if line.endswith(b"}")]
    experiences = replay.decode(response, request=request, config=GRANITE_CONFIG)
    assert_matches(experiences, request, events)
    assert_same(replay.decode(response.decode(), request=json.dumps(request)), experiences, ignore=())
    assert_same(replay.decode(events if request.get("stream") else events[0], request=request), experiences, ignore=())


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_capture_is_refused_with_its_cause(name, message):
    with pytest.raises(ReplayError, match=message):
        decode_capture(name)


def test_the_shipped_rollouts_load():
    experiences = replay.load(GRANITE_ROLLOUTS)
    records = [json.loads(line) for line in lzma.decompress(GRANITE_ROLLOUTS.read_bytes()).splitlines()]
    for line, record in enumerate(records):
        group = experiences[4 * line : 4 * line + 4]
        assert_matches(group, record["request"], [record["response"]])
        assert group[3].info == {name: record[name] for name in ("answer", "endpoint", "messages")}
        assert group[3].origin == f"{GRANITE_ROLLOUTS} line {line + 1}, sample 3"
    batch = replay.collate(experiences)
    assert batch.groups.tolist() == [index // 4 for index in range(64)]
    assert batch.mask.sum() == 2761


@pytest.mark.parametrize("endpoint", ["generate", "chat"])
def test_real_turns_join_alike_from_full_and_offset_routes(endpoint):
    (opening,), (full,), (offset,) = (
        decode_capture(f"mask/{endpoint}_{name}") for name in ("turn1", "turn2_full", "turn2_prompt_start")
    )
    joined = replay.join([opening, offset])
    assert_same([joined], [replay.join([opening, full])])
    assert torch.equal(joined.routed_experts, full.routed_experts)
    assert joined.action_mask.sum() == opening.completion_length + full.completion_length


def test_offset_routes_without_their_request_are_not_guessed_at():
    with pytest.raises(ReplayError, match=r"rows.*routed_experts_prompt_start"):
        replay.decode(capture("mask/chat_turn2_prompt_start")[1])


def test_a_weight_update_in_mid_sample_shows_token_by_token():
    batch = replay.collate(decode_capture("weights/5_update_mid_generation"))
    assert batch.experiences[0].weight_versions == (("1", 0, 13), ("2", 13, 32))
    assert batch.staleness(3)[0].tolist() == [2] * 13 + [1] * 19


def test_ties_make_masks_longer_than_top_k():
    (experience,) = decode_capture("mask/generate_topk_only")
    assert (experience.sampling.top_k, experience.support.counts.max()) == (5, 7)


def test_eos_and_stop_strings_keep_their_tokens():
    (stopped,) = decode_capture("mask/generate_stream_stop_string")
    assert (stopped.stop_reason, stopped.completion_length, stopped.tokens[-1]) == ("apples", 4, 1882)
    ended = replay.load(GRANITE_ROLLOUTS)[0]
    assert (ended.finish_reason, ended.tokens[-1], ended.action_mask[-1]) == ("stop", 0, True)


def test_each_prompt_of_a_response_is_a_group():
    assert replay.collate(decode_capture("mask/completions_two_prompts_n2")).groups.tolist() == [0, 0, 1, 1]


def test_token_id_strings_stand_in_for_missing_ids():
    request, body = capture("mask/chat_tokens_as_ids")
    response = json.loads(body)
    response["choices"][0]["token_ids"] = None
    (experience,) = replay.decode(response, request=request)
    assert_same([experience], decode_capture("mask/chat_tokens_as_ids"))
    # The sampled token, 35, is listed first but is not the likeliest.
    assert not experience.support.replayed
    assert rows_of(experience.support)[:2] == [[8309], [39]]


def test_greedy_samples_are_marked_and_warned_about():
    experiences = decode_capture("processed/generate_greedy")
    assert experiences[0].sampling.greedy
    with pytest.warns(ReplayWarning, match="greedy.*not the probabilities"):
        replay.collate(experiences)


def test_an_ambiguous_kind_stays_unknown_until_it_is_stated():
    assert decode_capture("raw/generate_t0.7_trunc")[0].logprob_kind is None
    assert decode_capture("raw/generate_t0.7_trunc", logprob_kind="raw")[0].logprob_kind == "raw"
    with pytest.warns(ReplayWarning, match="ignored for samples with a sampling mask"):
        assert decode_capture("mask/generate_t0.7_trunc", logprob_kind="raw")[0].logprob_kind == "processed"


@pytest.mark.parametrize(
    ("name", "record", "cure"),
    [
        ("mask/chat_stream", "routes", "--enable-return-routed-experts.*streams never"),
        ("mask/chat_n1_t1.0_trunc", "support", "--return-sampling-mask.*/inference/v1/generate"),
        ("mask/chat_tokens_as_ids", "support", "--return-sampling-mask"),
    ],
)
def test_requiring_what_an_endpoint_never_sends_names_the_cure(name, record, cure):
    with pytest.raises(ReplayError, match=f"sample 0.*{cure}"):
        decode_capture(name, require=[record])


def test_routes_of_another_model_are_refused():
    for change, message in [
        ({"num_hidden_layers": 12}, "another model"),
        ({"num_experts_per_tok": 4}, "another model"),
        ({"num_local_experts": 16}, "outside 0 to 15"),
    ]:
        with pytest.raises(ReplayError, match=message):
            decode_capture("mask/generate_min_p", config={**GRANITE_CONFIG, **change})


def test_a_stream_that_lost_a_chunk_or_part_of_one_is_refused():
    request, body = capture("mask/chat_stream")
    lines = [line for line in body.splitlines() if line]
    with pytest.raises(ReplayError, match="holds 27 tokens, but the engine counted 28"):
        replay.decode(lines[:5] + lines[6:], request=request)
    with pytest.raises(ReplayError, match="Broken JSON"):
        replay.decode([*lines[:5], lines[5][:-9], *lines[6:]], request=request)
