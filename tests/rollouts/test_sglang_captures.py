"""A real SGLang's responses, against the model that gave them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import replay
from replay import ReplayError, ReplayWarning
from tests.rollouts.captures import sglang_captures, unpack_captures

CAPTURES = sglang_captures()
CONFIG = {"num_hidden_layers": 2, "num_experts_per_tok": 2, "num_local_experts": 8}
REFUSED = {
    "chat_stream_split_character": "9 logprobs for 16.*does not show which.*Use /generate",
    "completions_n2": "routes of one choice",
    "generate_mask_n2_error": "The engine answered with error",
}


def decode(name):
    return replay.decode(CAPTURES[name]["response"], request=CAPTURES[name]["request"], config=CONFIG)


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
def test_every_logprob_is_the_models_own_under_the_recorded_routes_and_masks(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(unpack_captures(tmp_path, "sglang_tiny") / "model", dtype="float32")
    names = [name for name in CAPTURES if name not in (*REFUSED, "generate_greedy")]
    assert len(names) == 26
    for name in names:
        batch = replay.collate(decode(name))
        with torch.no_grad():
            gaps = (replay.score(model, batch).logprobs - batch.sampler_logprobs)[batch.mask].abs()
        assert gaps.max() < 0.1, name  # A logprob that belongs to another token is off by about 1.


@pytest.mark.parametrize(("name", "message"), REFUSED.items())
def test_a_capture_is_refused_with_its_cause(name, message):
    with pytest.raises(ReplayError, match=message):
        decode(name)


@pytest.mark.parametrize(("name", "missing"), [("eos", [2]), ("stop_string", [2, 7])])
def test_a_chat_stream_loses_only_the_logprobs_of_tokens_without_text(name, missing):
    (whole,) = decode(f"chat_{name}")
    with pytest.warns(ReplayWarning, match="masked out and counted"):
        (streamed,) = decode(f"chat_stream_{name}")
    assert torch.equal(streamed.tokens, whole.tokens)
    assert (~streamed.action_mask).nonzero().flatten().tolist() == missing
    assert streamed.unusable_logprobs == len(missing)
    assert torch.equal(streamed.logprobs[streamed.action_mask], whole.logprobs[streamed.action_mask])


def chat_stream(pieces, ids, stop=None):
    """`pieces` pairs each chunk's text with the bytes of the tokens whose logprobs it has."""

    def chunk(content, tokens, **ending):
        logprobs = {"content": [{"token": "?", "bytes": list(each), "logprob": -1.0} for each in tokens]}
        return {"id": "c", "choices": [{"delta": {"content": content}, "logprobs": logprobs, **ending}]}

    chunks = [chunk(*piece, matched_stop=None) for piece in pieces]
    chunks.append(chunk(None, [], finish_reason="stop" if stop else "length", matched_stop=stop))
    chunks.append({"id": "c", "choices": [], "sglext": {"input_ids": [1], "output_ids": [ids]}})
    return "".join(f"data: {json.dumps(each)}\n\n" for each in chunks)


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
@pytest.mark.parametrize(
    ("pieces", "stop", "kept"),
    [
        ([("a", [b"a"]), ("é", [b"\xa9"])], None, [1, 0, 1]),
        ([("é", [b"\xa9"])], 9, [0, 1, 0]),
        ([("a", [b"a"]), ("\ufffd", [b"<end>"])], 9, [1, 0, 1]),  # The stop token flushed half a character.
        ([("a", [b"a"]), ("b", [b"b"])], None, None),  # A special token may be in any of three places.
        ([("a", [b"a"])], 9, None),
        ([("a", [b"a", b"<end>"])], 9, None),
        ([(" ", [b" \xc3"]), ("é", [b"\xa9"])], None, None),  # Both halves are there, so the gap is elsewhere.
    ],
)
def test_a_gap_is_placed_only_where_the_text_settles_it(pieces, stop, kept):
    stream = chat_stream(pieces, [7, 8, 9], stop)
    if kept is None:
        with pytest.raises(ReplayError, match="Use /generate"):
            replay.decode(stream)
    else:
        assert replay.decode(stream)[0].action_mask.tolist() == kept
