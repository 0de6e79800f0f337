"""Ways to get wrong data with no error. Each must raise, or leave a mark on the experience."""

import base64
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning, Sampling
from tests.rollouts import payloads as p
from tests.rollouts.payloads import CONFIG, NO_SGLANG_MASK, ROUTES, b64, npy
from tests.rollouts.test_formats import CHAT_REQUEST, decode_one, decode_sglang


def changed(routes, index, value):
    routes = routes.astype(np.int32)
    routes[index] = value
    return routes


def npy_claiming(shape):
    header = repr({"descr": "|u1", "fortran_order": False, "shape": shape}).encode().ljust(117) + b"\n"
    return base64.b64encode(b"\x93NUMPY\x01\x00\x76\x00" + header).decode()


BAD_VLLM_CHOICES = {
    "one row per token": ({"routed_experts": npy(np.concatenate([ROUTES, ROUTES[:1]]))}, "5 rows.*need 4"),
    "completion rows only": ({"routed_experts": npy(ROUTES[2:])}, "2 rows.*need 4.*routed_experts_prompt_start"),
    "broken base64": ({"routed_experts": npy(ROUTES)[:-6] + "!!!!=="}, "not valid base64"),
    "cut routes": ({"routed_experts": npy(ROUTES)[:-8]}, "holds 19 bytes.*takes 24"),
    "broken header": ({"routed_experts": npy(ROUTES)[:40]}, r"broken \.npy header"),
    "float routes": ({"routed_experts": npy(ROUTES.astype(np.float32))}, "must hold integers"),
    "pickled routes": ({"routed_experts": npy(ROUTES.astype(object))}, "must hold integers"),
    "flat routes": ({"routed_experts": npy(ROUTES.reshape(4, 6))}, "3 dimensions"),
    "expert out of range": ({"routed_experts": npy(changed(ROUTES, (2, 1, 0), 8))}, "row 2, layer 1 names expert 8"),
    "engine padding": ({"routed_experts": npy(changed(ROUTES, 1, -1))}, "names expert -1"),
    "repeated expert": ({"routed_experts": npy(changed(ROUTES, (3, 2), 5))}, r"row 3, layer 2 is \[5, 5\]"),
    "unwritten row": ({"routed_experts": npy(changed(ROUTES, 3, 0))}, "row 3, layer 1 is all zeros"),
    "capture never bound": ({"routed_experts": npy(ROUTES * 0)}, "all zeros.*--enable-return-routed-experts"),
    "rejected draft slot": ({"token_ids": [7, -1]}, "-1 at position 1.*corrupt"),
    "fractional id": ({"token_ids": [7, 9.5]}, "must hold integers"),
    "boolean id": ({"token_ids": [7, True]}, "must hold integers"),
    "text only": ({"token_ids": None, "logprobs": None, "text": "ok"}, "never tokenised again.*return_token_ids"),
    "no logprobs": ({"logprobs": None}, "no logprobs"),
    "too few logprobs": ({"logprobs": p.entries([7], [-1])}, "1 logprobs for 2"),
    "other tokens' logprobs": ({"logprobs": p.entries([9, 7], [-1, -1])}, "token 0 is 7.*that of token 9"),
    "logits": ({"logprobs": p.entries([7, 9], [14.5, 9.0])}, "logits.*--logprobs-mode"),
    "token outside its mask": ({"sampling_mask": [[4, 7], [8]]}, r"token 1 \(id 9\) is outside"),
    "short mask": ({"sampling_mask": [[4, 7]]}, "1 rows for 2"),
    "empty mask row": ({"sampling_mask": [[4, 7], []]}, "Row 1 of the sampling mask is empty"),
    "repeated member": ({"sampling_mask": [[7, 4, 7], [9]]}, "token 7 twice"),
    "span past the end": ({"weight_versions": [{"version": "1", "start": 0, "end": 3}]}, "within the 2"),
}
INTERLEAVED = base64.b64encode(np.array([(4, -1.38), (7, -0.28), (9, 0)], "<u4,<f4").tobytes()).decode()
GOOD_COMPACT = p.compact(p.MASK, p.MEMBER_LOGPROBS)
BAD_PRIME_CHOICES = {
    "offsets as counts": (
        {"sampling_mask": {"ids": p.packed([4, 7, 9], "int32"), "counts": p.packed([0, 2, 3], "int32")}},
        "row lengths, not offsets",
    ),
    "wrong dtype": ({"sampling_mask": {"ids": p.packed([4, 7, 9], "int64"), "counts": [2, 1]}}, "dtype of int32"),
    "interleaved pairs": ({"compact_logprobs": {**GOOD_COMPACT, "data": INTERLEAVED}}, "compact_logprobs holds"),
    "unknown format": ({"compact_logprobs": {**GOOD_COMPACT, "format": "v2"}}, "format 'v2'"),
    "flat offsets": ({"compact_logprobs": {**GOOD_COMPACT, "offsets": [0, 3, 3]}}, "strictly rising"),
    "another order": ({"compact_logprobs": p.compact([[7, 4], [9]], p.MEMBER_LOGPROBS)}, "same order"),
    "mass below 1": ({"compact_logprobs": p.compact(p.MASK, [np.log([0.25, 0.7495]), [0]])}, "add up to 0.9995"),
    "sentinel": ({"compact_logprobs": p.compact(p.MASK, [[-9999, 0], [0]])}, "no -9999"),
    "not finite": ({"compact_logprobs": p.compact(p.MASK, [[-np.inf, 0], [0]])}, "not finite"),
    "head without the sample": (
        {"sampling_mask": None, "compact_logprobs": p.compact([[4], [9]], [[-1], [-1]])},
        "lacks the sampled token",
    ),
    "two values for one id": (
        {"sampling_mask": None, "compact_logprobs": p.compact([[7, 7], [9]], [[-1, -2], [-1]])},
        "two different logprobs",
    ),
    "start after the prompt": ({"routed_experts": p.packed(ROUTES[4:], "uint8", start=4)}, "after the end"),
}


@pytest.mark.parametrize("name", [*BAD_VLLM_CHOICES, *BAD_PRIME_CHOICES])
def test_a_bad_choice_is_refused_by_name(name):
    changes, message = {**BAD_VLLM_CHOICES, **BAD_PRIME_CHOICES}[name]
    bad = (p.vllm_response if name in BAD_VLLM_CHOICES else p.prime_response)(index=1, **changes)
    bad["choices"].insert(0, p.vllm_choice())
    with pytest.raises(ReplayError, match=f"^response a1, sample 1: .*{message}"):
        replay.decode(bad, request=p.vllm_request(), config=CONFIG)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampler_support": p.sampler_support([[4, 5], [9]])}, "outside its recorded support"),
        ({"sampler_support": p.sampler_support(logprobs=[[-1, -1], [0]])}, "add up to 0.73"),
        ({"sampler_support": p.sampler_support(logprobs=[[0, 0], [0]], replayed=False)}, "add up to 2"),
        ({"sampler_support": {"ids": [4, 7, 9], "counts": [2, 1]}}, "mask or a head"),
        ({"completion_logprobs": [-2.0, 0.0]}, "-2.00000, but -0.28768 in its support"),
    ],
)
def test_a_bad_renderers_result_is_refused(changes, message):
    with pytest.raises(ReplayError, match=message):
        decode_one(p.renderers_result(**changes))


@pytest.mark.parametrize(
    ("meta", "message"),
    [
        ({"routed_experts": b64(ROUTES[1:], "<i4")}, "3 rows.*routed_experts_start_len"),
        ({"routed_experts": b64(ROUTES.ravel()[1:], "<i4")}, "no whole number"),
        ({"output_token_logprobs": [[7, -0.5, None], [9, -0.1, None]]}, "must hold integers"),
        ({"output_token_sampling_mask_length": 3}, "mask has 2 rows"),
        ({"completion_tokens": 5}, "lost or repeated"),
        ({"prompt_tokens": 2, "routed_experts": None}, "counted 2 prompt tokens"),
        ({**NO_SGLANG_MASK, "top_p_token_ids": [7, 4, 9], "top_p_token_offsets": [2, 1]}, "3 strictly rising"),
        ({**NO_SGLANG_MASK, "output_token_logprobs": None}, "return_logprob"),
    ],
)
def test_a_bad_sglang_result_is_refused(meta, message):
    with pytest.raises(ReplayError, match=message):
        decode_sglang(**meta)


def test_sglang_routes_take_their_shape_from_the_config_alone():
    with pytest.raises(ReplayError, match=r"no shape. Pass config="):
        decode_one(p.sglang_item(), p.sglang_request(), config=None)
    swapped = {"num_hidden_layers": 2, "num_experts_per_tok": 3}
    with pytest.raises(ReplayError, match="another model's layer count"):
        decode_one(p.sglang_item(), p.sglang_request(), config=swapped)


def test_trinitys_losses_are_not_inherited():
    with pytest.raises(ReplayError, match="ids above 255 have wrapped"):
        decode_one(p.trinity_experience(), config={**vars(CONFIG), "num_experts": 512})
    with pytest.raises(ReplayError, match="3 rows"):
        decode_one(p.trinity_experience(routed_experts=ROUTES[1:]))
    with pytest.raises(ReplayError, match="no logprobs"):
        decode_one(p.trinity_experience(logprobs=torch.zeros(0)))


@pytest.mark.parametrize("prefix", [b"", b"TRXP\x01"])
def test_pickles_are_never_opened(prefix, tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    data = prefix + pickle.dumps(Marks())
    (tmp_path / "buffer.bin").write_bytes(data)
    for read in (lambda: replay.decode(data), lambda: replay.load(tmp_path / "buffer.bin")):
        with pytest.raises(ReplayError, match="pickled"):
            read()
    with pytest.raises(ReplayError, match="pickled tensor"):
        decode_one(p.vllm_response(), {"prompt_embeds": base64.b64encode(data).decode()})
    assert not (tmp_path / "unpickled").exists()


def test_one_sglext_array_is_not_shared_out_among_choices():
    choices = [p.sglang_chat_choice(0), p.sglang_chat_choice(1)]
    with pytest.raises(ReplayError, match=r"routes of one choice.*return_meta_info"):
        replay.decode({"choices": choices, "sglext": {"routed_experts": b64(ROUTES, "<i4")}}, config=CONFIG)


@pytest.mark.parametrize("lacking", [0, 1])
def test_one_response_without_routes_is_named_with_the_flag_and_the_field(lacking):
    items = [p.sglang_item(**({"routed_experts": None} if index == lacking else {})) for index in range(2)]
    with pytest.raises(ReplayError, match=f"sample {lacking}.*--enable-return-routed-experts.*return_routed_experts"):
        replay.decode(items, request=p.sglang_request(), config=CONFIG)
    responses = [p.vllm_response(**({"routed_experts": None} if index == lacking else {})) for index in range(2)]
    with pytest.raises(ReplayError, match=f"sample {lacking}.*--enable-return-routed-experts"):
        replay.decode(responses, request=p.vllm_request())


@pytest.mark.parametrize(
    ("asked", "cure"),
    [
        ({"return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"return_routed_expert": True}, "sets 'return_routed_expert'"),
        ({"sampling_params": {"return_routed_experts": True}}, "top level"),
        ({"return_sampling_mask": True}, "top_k > 0"),
    ],
)
def test_asking_and_getting_nothing_raises(asked, cure):
    item = p.sglang_item(routed_experts=None, **NO_SGLANG_MASK)
    assert decode_one(item, p.sglang_request(return_routed_experts=False)).routed_experts is None
    with pytest.raises(ReplayError, match=cure):
        decode_one(item, p.sglang_request(**asked))


def test_settings_left_to_the_checkpoint_are_not_assumed_in_silence():
    chat = {"choices": [p.sglang_chat_choice()]}
    assert decode_one(chat, {"messages": [], "top_p": 0.9}).sampling is None
    with pytest.warns(ReplayWarning, match="leaves out top_k, min_p, repetition_penalty.*generation_config"):
        decode_one(chat, {"messages": [], "temperature": 1.0, "top_p": 0.9})
    assert decode_one(chat, {"temperature": 1.0}, sampling=Sampling(0.6, top_k=20)).sampling == Sampling(1.0, 20)


def test_an_incremental_abort_does_not_repeat_its_last_token():
    opening, _ = p.sglang_events(incremental=True)
    closing = {"output_ids": [7], "meta_info": {"id": "b2", "completion_tokens": 1, "finish_reason": {"type": "abort"}}}
    experience = decode_one([opening, closing], p.sglang_request())
    assert (experience.tokens.tolist(), experience.finish_reason) == ([11, 12, 13, 7], "abort")
    assert experience.logprobs.tolist() == pytest.approx(p.LOGPROBS[:1])


def test_the_last_incremental_event_alone_is_not_a_sample():
    with pytest.raises(ReplayError, match="lost or repeated"):
        decode_one(p.sglang_events(incremental=True)[1], p.sglang_request())


def test_done_does_not_mean_finished():
    chunk = p.vllm_response(finish_reason=None, routed_experts=None)
    with pytest.raises(ReplayError, match="error 500 instead of a sample: out of memory"):
        decode_one(p.sse([chunk, {"error": {"message": "out of memory", "code": 500}}]), p.vllm_request())
    with pytest.raises(ReplayError, match=r"\[DONE\].*no finish reason"):
        decode_one(p.sse([chunk]), p.vllm_request())
    with pytest.warns(ReplayWarning, match="cut off"):
        experience = decode_one(p.sse([chunk], done=False) + 'data: {"choices": [{"tok', p.vllm_request())
    assert (experience.finish_reason, experience.completion_length) == ("unfinished", 2)


@pytest.mark.parametrize("reason", ["stop", "length", "abort", "repetition", "tool_calls"])
def test_finish_reasons_stay_distinct(reason):
    assert decode_one(p.vllm_response(finish_reason=reason), p.vllm_request()).finish_reason == reason


@pytest.mark.filterwarnings("ignore::replay.ReplayWarning")
def test_nan_happened_is_no_stop_and_carries_no_loss():
    item = p.sglang_item([7, 2], finish_reason={"type": "stop", "matched": "NaN happened"})
    chat = {"choices": [p.sglang_chat_choice(finish_reason="stop", matched_stop="NaN happened")]}
    for response, request in [(item, p.sglang_request()), (chat, CHAT_REQUEST)]:
        experience = decode_one(response, request)
        assert (experience.finish_reason, experience.action_mask.tolist()) == ("nan", [False, False])


def test_ids_are_kept_however_the_text_would_be_split():
    response = p.vllm_response(text="ab", sampling_mask=None)
    response["choices"][0]["logprobs"] = {"content": [{"token": text, "logprob": -1} for text in "ab"]}
    assert decode_one(response, p.vllm_request()).tokens.tolist() == [11, 12, 13, 7, 9]


def test_prompts_that_ids_cannot_reproduce_are_refused():
    with pytest.raises(ReplayError, match=r"all 0.*prompt_embeds"):
        decode_one(p.request_output(prompt_token_ids=[0, 0, 0]))
    with pytest.warns(ReplayWarning, match="input_embeds"):
        decode_one({**p.sglang_item(), "prompt_token_ids": [1, 1, 1]})
    with pytest.raises(ReplayError, match="encoder-decoder"):
        decode_one(p.request_output(encoder_prompt_token_ids=[5]))
    with pytest.raises(ReplayError, match="differs from the request's at position 2"):
        decode_one(p.request_output(), p.vllm_request([11, 12, 99]))
    with pytest.raises(ReplayError, match=r"prompt's token ids are unknown.*return_token_ids"):
        decode_one(p.vllm_response())


def test_weak_evidence_about_weights_is_warned_about():
    with pytest.warns(ReplayWarning, match="update in mid-sample goes unseen"):
        assert decode_sglang(weight_versions=None).weight_versions == (("step-3", 0, 2),)
    with pytest.warns(ReplayWarning, match="routes are stale.*flush_cache"):
        decode_sglang(prefill_weight_versions=[{"version": "step-2", "start": 0, "end": 3}])


def test_routes_recomputed_under_new_weights_are_dropped():
    spans = [{"version": "3", "start": 0, "end": 1}, {"version": "4", "start": 1, "end": 2}]
    assert np.array_equal(decode_sglang(num_retractions=1).routed_experts, ROUTES)
    assert np.array_equal(decode_sglang(weight_versions=spans).routed_experts, ROUTES)
    with pytest.warns(ReplayWarning, match="recomputed"):
        routes = decode_sglang(weight_versions=spans, num_retractions=1).routed_experts
    assert (routes[:3] == -1).all()
    assert np.array_equal(routes[3], ROUTES[3])


@pytest.mark.parametrize(
    "response",
    [
        p.vllm_response(routed_experts=npy_claiming((2**30, 48, 8))),
        p.vllm_response(routed_experts=npy_claiming((0, 2**30, 2**30))),
        p.prime_response(routed_experts={**p.packed(ROUTES, "uint8"), "shape": [2**31 - 1, 512, 64]}),
        p.prime_response(compact_logprobs={**GOOD_COMPACT, "offsets": [0, 2, 2**40]}),
        p.vllm_response(sampling_mask={"ids": [4, 7, 9], "counts": [2**31 - 1, 2**31 - 1]}),
        p.vllm_response(token_ids=["x" * 20_000, *range(20_000)]),
        p.vllm_response(index=2**62),
        "[" * 100_000,
        '{"choices":' * 50_000,
    ],
    ids=lambda _: "",
)
def test_a_payload_that_claims_too_much_is_refused_without_the_allocation(response):
    text = response if isinstance(response, str) else json.dumps(response)
    replay.decode(json.dumps(p.vllm_response()), request=p.vllm_request())
    tracemalloc.start()
    try:
        with pytest.raises(ReplayError):
            replay.decode(text, request=p.vllm_request())
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("response", [None, 5, "", b"\xff\xfe\x00", "<html>502</html>", {}, [], {"choices": []}])
def test_what_is_no_response_is_refused(response):
    with pytest.raises(ReplayError):
        replay.decode(response)


def test_part_of_an_sglang_batch_is_not_given_the_first_prompt():
    with pytest.raises(ReplayError, match="asks for 2 samples, but there are 1"):
        decode_one(p.sglang_item(), p.sglang_request(input_ids=[[1, 2, 3], p.PROMPT]))


def test_a_cumulative_event_out_of_order_does_not_shorten_the_sample():
    opening, whole = p.sglang_events(incremental=False)
    whole["meta_info"]["finish_reason"] = None
    with pytest.raises(ReplayError, match="lost or repeated"):
        decode_one([whole, opening], p.sglang_request())


def test_one_trinity_experience_without_routes_is_named():
    with pytest.raises(ReplayError, match=r"sample 1.*--enable-return-routed-experts"):
        replay.decode([p.trinity_experience(), p.trinity_experience(routed_experts=None)])
    assert len(replay.decode([p.trinity_experience(), p.trinity_experience(truncate_status="prompt_truncated")])) == 2


@pytest.mark.parametrize("setting", [{"min_tokens": 4}, {"response_format": {"type": "json_object"}}, {"regex": "a+"}])
def test_a_constraint_needs_a_mask(setting):
    decode_one(p.vllm_response(), p.vllm_request(**setting))
    decode_one(p.vllm_response(sampling_mask=None), p.vllm_request(min_tokens=0, response_format={"type": "text"}))
    with pytest.warns(ReplayWarning, match=f"sets {next(iter(setting))}.*--return-sampling-mask"):
        decode_one(p.vllm_response(sampling_mask=None), p.vllm_request(**setting))
