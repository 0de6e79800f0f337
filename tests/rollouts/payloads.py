"""One small sample, written out in each engine's format, independently of the decoders."""

import base64
import io
import json
import math
from dataclasses import fields
from types import SimpleNamespace

import numpy as np
import torch

from replay.rollouts import Experience, Support

PROMPT, COMPLETION = [11, 12, 13], [7, 9]
MASK = [[4, 7], [9]]
MEMBER_LOGPROBS = [[math.log(0.25), math.log(0.75)], [0.0]]
LOGPROBS = [math.log(0.75), 0.0]
UNTRUNCATED_LOGPROBS = [math.log(0.6), math.log(0.9)]
# Three layers, of which the first is dense, and two experts per token.
ROUTES = np.array([[[0, 0], [a, b], [b + 4, a + 4]] for a, b in [(1, 3), (2, 0), (3, 1), (0, 2)]], np.uint8)
CONFIG = SimpleNamespace(num_hidden_layers=3, num_experts_per_tok=2, num_experts=8)
SETTINGS = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.0, "repetition_penalty": 1.0}
SPANS = [{"version": "step-3", "start": 0, "end": 2}]


def b64(values, dtype):
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def packed(values, dtype, **more):
    return {"data": b64(values, dtype), "shape": list(np.shape(values)), "dtype": dtype, **more}


def entries(tokens, logprobs):
    return {"content": [{"token_id": token, "logprob": value} for token, value in zip(tokens, logprobs, strict=True)]}


def triples(tokens, logprobs):
    return [[value, token, None] for token, value in zip(tokens, logprobs, strict=True)]


def compact(rows, logprobs, num_top_logprobs=4):
    ids, values = np.concatenate(rows).astype("<u4"), np.concatenate(logprobs).astype("<f4")
    return {
        "data": base64.b64encode(ids.tobytes() + values.tobytes()).decode(),
        "format": "u32-f32-le-v1",
        "offsets": np.cumsum([0, *map(len, rows)]).tolist(),
        "num_top_logprobs": num_top_logprobs,
    }


def sse(events, done=True):
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n" * done


def vllm_request(prompt=PROMPT, **settings):
    return {"token_ids": list(prompt), "sampling_params": {**SETTINGS, **settings}}


def vllm_choice(**changes):
    return {
        "index": 0,
        "token_ids": list(COMPLETION),
        "finish_reason": "length",
        "stop_reason": None,
        "logprobs": entries(COMPLETION, LOGPROBS),
        "sampling_mask": [list(row) for row in MASK],
        "weight_versions": [dict(span) for span in SPANS],
        "routed_experts": npy(ROUTES),
        **changes,
    }


def vllm_response(**changes):
    return {"request_id": "a1", "choices": [vllm_choice(**changes)]}


def prime_response(**changes):
    forms = {
        "logprobs": None,
        "sampling_mask": {"ids": packed([4, 7, 9], "int32"), "counts": packed([2, 1], "int32")},
        "compact_logprobs": compact(MASK, MEMBER_LOGPROBS),
        "routed_experts": packed(ROUTES, "uint8", start=0),
    }
    return vllm_response(**{**forms, **changes})


def renderers_result(**changes):
    return {
        "request_id": "r1",
        "prompt_ids": list(PROMPT),
        "completion_ids": list(COMPLETION),
        "completion_logprobs": np.array(LOGPROBS, np.float32),
        "sampler_support": sampler_support(),
        "routed_experts": {**packed(ROUTES, "uint8", start=0), "data": memoryview(b64(ROUTES, "uint8").encode())},
        "finish_reason": "length",
        "weight_versions": SPANS,
        **changes,
    }


def sampler_support(rows=MASK, logprobs=MEMBER_LOGPROBS, replayed=True):
    return SimpleNamespace(
        ids=np.concatenate(rows).astype(np.int32),
        counts=np.array([len(row) for row in rows], np.int32),
        logprobs=logprobs and np.concatenate(logprobs).astype(np.float32),
        replayed=replayed,
    )


def sglang_request(**changes):
    return {"input_ids": list(PROMPT), "sampling_params": dict(SETTINGS), "return_logprob": True, **changes}


def sglang_meta(**changes):
    meta = {
        "id": "b2",
        "prompt_tokens": 3,
        "completion_tokens": 2,
        "num_retractions": 0,
        "finish_reason": {"type": "length", "length": 2},
        "output_token_logprobs": triples(COMPLETION, UNTRUNCATED_LOGPROBS),
        "output_token_sampling_mask": [[7, 4], [9]],
        "output_token_sampling_logprobs": list(LOGPROBS),
        "weight_version": "step-3",
        "weight_versions": [dict(span) for span in SPANS],
        "routed_experts": b64(ROUTES, "<i4"),
        **changes,
    }
    return {name: value for name, value in meta.items() if value is not None or name == "finish_reason"}


NO_SGLANG_MASK = {"output_token_sampling_mask": None, "output_token_sampling_logprobs": None}


def sglang_item(output_ids=COMPLETION, **meta):
    return {"text": "ok", "output_ids": list(output_ids), "meta_info": sglang_meta(**meta)}


def sglang_events(incremental):
    opening = sglang_item(
        [7],
        completion_tokens=1,
        finish_reason=None,
        output_token_logprobs=triples([7], UNTRUNCATED_LOGPROBS[:1]),
        output_token_sampling_mask=[[7, 4]],
        output_token_sampling_logprobs=LOGPROBS[:1],
        output_token_sampling_mask_length=1,
        routed_experts=None,
        weight_version="default",
        weight_versions=None,
    )
    delta = sglang_item(
        [9],
        output_token_logprobs=triples([9], UNTRUNCATED_LOGPROBS[1:]),
        output_token_sampling_mask=[[9]],
        output_token_sampling_logprobs=LOGPROBS[1:],
        output_token_sampling_mask_length=1,
    )
    return [opening, delta if incremental else sglang_item(output_token_sampling_mask_length=2)]


def sglang_chat_choice(index=0, **changes):
    return {
        "index": index,
        "message": {"role": "assistant", "content": "ok"},
        "logprobs": {"content": [{"token": "x", "logprob": value} for value in UNTRUNCATED_LOGPROBS]},
        "finish_reason": "length",
        "matched_stop": None,
        "prompt_token_ids": list(PROMPT),
        "response_token_ids": list(COMPLETION),
        **changes,
    }


def request_output(tokens=COMPLETION, first=0, finish_reason="length", **changes):
    """vLLM's offline result for `tokens`, which begin at completion index `first`."""
    span = slice(first, first + len(tokens))
    completion = SimpleNamespace(
        index=0,
        token_ids=tuple(tokens),
        logprobs=[{token: SimpleNamespace(logprob=v, rank=1)} for token, v in zip(tokens, LOGPROBS[span], strict=True)],
        finish_reason=finish_reason,
        stop_reason=None,
        routed_experts=ROUTES if finish_reason else None,
        sampling_mask=SimpleNamespace(token_ids=MASK[span]),
        weight_versions=[SimpleNamespace(**SPANS[0])] if finish_reason else None,
    )
    return SimpleNamespace(**{"request_id": "0", "prompt_token_ids": PROMPT, "outputs": [completion], **changes})


def trinity_experience(**changes):
    given = {
        "tokens": torch.tensor(PROMPT + COMPLETION, dtype=torch.int32),
        "prompt_length": 3,
        "logprobs": torch.tensor(LOGPROBS),
        "action_mask": torch.tensor([True, True]),
        "routed_experts": torch.from_numpy(ROUTES),
        "eid": SimpleNamespace(batch=4, task=2, tid="4/2"),
        "reward": 1.0,
        "info": {"answer": "42"},
        "truncate_status": None,
    }
    return SimpleNamespace(**{**given, **changes})


def experience(**changes):
    given = {
        "tokens": PROMPT + COMPLETION,
        "prompt_length": 3,
        "logprobs": LOGPROBS,
        "routed_experts": ROUTES,
        "support": Support.from_rows(MASK),
    }
    return Experience(**{**given, **changes})


def routes_of(tokens, shift=0, layers=3, top_k=2, experts=64):
    """[len(tokens), layers, top_k]: a function of each token's id, so a misplaced row shows."""
    slots = np.arange(layers * top_k).reshape(layers, top_k)
    return (np.asarray(tokens, np.int64).reshape(-1, 1, 1) + slots + shift) % experts


def rows_of(support, values=None):
    values = support.ids if values is None else values
    return [row.tolist() for row in values.split(support.counts.tolist())]


def assert_same(actual, expected, ignore=("origin",)):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        for field in fields(Experience):
            if field.name not in ignore:
                _assert_equal(getattr(ours, field.name), getattr(theirs, field.name), field.name)


def _assert_equal(actual, expected, name):
    if isinstance(expected, Support):
        _assert_equal(vars(actual), vars(expected), name)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), name
        for key in expected:
            _assert_equal(actual[key], expected[key], f"{name}.{key}")
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert ((actual == expected) | (actual.isnan() & expected.isnan())).all(), name
    else:
        assert actual == expected, name
