from dataclasses import replace

import numpy as np
import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning, Sampling, Support
from tests.rollouts import payloads as p
from tests.rollouts.payloads import assert_same, routes_of, rows_of


def turn(prompt, completion, version=0, start=0, routes=None, **changes):
    """Decoded from the wire. Its routes depend on the weight version, as a recomputed prefix's would."""
    routes = routes_of((prompt + completion)[start:-1], shift=version).astype(np.uint8) if routes is None else routes
    response = p.vllm_response(
        token_ids=completion,
        logprobs=p.entries(completion, [-token / 64 for token in completion]),
        sampling_mask=[[0, token] for token in completion],
        weight_versions=[{"version": str(version), "start": 0, "end": len(completion)}],
        routed_experts=p.npy(routes),
        finish_reason="stop",
    )
    (decoded,) = replay.decode(response, request=p.vllm_request(prompt, routed_experts_prompt_start=start))
    return replace(decoded, **changes)


OPENING = turn([1, 2], [3, 4], group="episode", info={"a": 1})
HISTORY = [1, 2, 3, 4, 5, 6]


def test_everything_is_merged_together():
    joined = replay.join([OPENING, turn(HISTORY, [8], 1, reward=0.5, finish_reason="length", info={"b": 2})])
    assert (joined.tokens.tolist(), joined.prompt_length) == ([*HISTORY, 8], 2)
    assert joined.action_mask.tolist() == [True, True, False, False, True]
    assert (joined.logprobs[joined.action_mask] * -64).tolist() == [3, 4, 8]
    assert rows_of(joined.support) == [[0, 3], [0, 4], [], [], [0, 8]]
    assert joined.weight_versions == (("0", 0, 2), ("1", 4, 5))
    assert (joined.reward, joined.group, joined.finish_reason) == (0.5, "episode", "length")
    assert (joined.info, joined.unusable_logprobs) == ({"a": 1, "b": 2}, 0)
    assert (joined.sampling, joined.logprob_kind, joined.engine) == (OPENING.sampling, "processed", "vllm")


@pytest.mark.parametrize("start", [0, 2, 3])
def test_earlier_rows_win_and_the_boundary_row_comes_from_the_next_turn(start):
    joined = replay.join([OPENING, turn(HISTORY, [8, 9], version=20, start=start)])
    assert np.array_equal(joined.routed_experts, np.concatenate([routes_of([1, 2, 3]), routes_of([4, 5, 6, 8], 20)]))
    assert (replay.collate([joined]).routes[0] == -1).all(dim=(1, 2)).tolist() == [False] * 7 + [True]


def test_rows_that_no_turn_recorded_stay_unrecorded():
    routes = replay.join([OPENING, turn(HISTORY, [8], start=5)]).routed_experts
    assert (routes[:, 0, 0] == -1).tolist() == [False, False, False, True, True, False]
    with pytest.warns(ReplayWarning, match="no routes"):
        routes = replay.join([replace(OPENING, routed_experts=None), turn(HISTORY, [8])]).routed_experts
    assert (routes[:, 0, 0] == -1).tolist() == [True] * 3 + [False] * 3


def test_joining_is_associative():
    turns = [OPENING, turn(HISTORY, [8], 1, start=3), turn([*HISTORY, 8], [9, 10], 2, start=6)]
    stepwise = [replay.join([replay.join(turns[:2]), turns[2]]), replay.join([turns[0], replay.join(turns[1:])])]
    assert_same(stepwise, [replay.join(turns)] * 2)


def test_wide_expert_ids_survive_a_narrow_turn_joining_padding_and_saving(tmp_path):
    narrow, wide = np.array([[[0, 127]], [[128, 255]]], np.uint8), np.array([[[255, 256]], [[511, 0]]], np.uint16)
    turns = [turn([1], [2, 3], routes=narrow), turn([1, 2, 3, 4], [5], start=2, routes=wide)]
    replay.save([replay.join(turns), turns[0]], tmp_path)
    routes = replay.collate(replay.load(tmp_path)).routes[:, :, 0].tolist()
    assert routes[0] == [[0, 127], [128, 255], [255, 256], [511, 0], [-1, -1]]
    assert routes[1] == [[0, 127], [128, 255], *[[-1, -1]] * 3]


def test_stored_bytes_grow_linearly_over_fifty_turns(tmp_path):
    turns, history = [], [1]
    for _ in range(50):
        prompt, start = history + [2] * 10, max(len(history) - 1, 0)
        history = prompt + [3] * 10
        routes = routes_of(history[start:-1], layers=48, top_k=8, experts=256).astype(np.uint8)
        turns.append(turn(prompt, [3] * 10, start=start, routes=routes))
    for count in (5, 50):
        replay.save([replay.join(turns[:count])], tmp_path / "joined.arrow")
        ids = count * 20 * 48 * 8
        assert ids < (tmp_path / "joined.arrow").stat().st_size < 1.05 * ids + 8000
    replay.save(turns, tmp_path / "apart.arrow")
    assert (tmp_path / "apart.arrow").stat().st_size < 1.8 * ids


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([1, 2, 30, 4, 5], "position 2 it has token 30, where that turn has token 3"), ([1, 2, 3], "position 3 it ends")],
)
def test_a_turn_that_does_not_extend_the_last_names_the_position(prompt, message):
    with pytest.raises(ReplayError, match=f"Turn 1 .*{message}"):
        replay.join([OPENING, turn(prompt, [4, 9])])


def test_the_templates_assistant_mask_removes_loss_and_never_adds_it():
    request = {**p.vllm_request(HISTORY), "assistant_tokens_mask": [0, 0, 1, 0, 1, 0]}
    (second,) = replay.decode(p.vllm_response(routed_experts=p.npy(routes_of([*HISTORY, 7]))), request=request)
    assert replay.join([OPENING, second]).action_mask.tolist() == [True, False, False, False, True, True]


def test_turns_sampled_differently_do_not_join():
    with pytest.raises(ReplayError, match="differ in sampling"):
        replay.join([OPENING, turn(HISTORY, [8], sampling=Sampling(0.3))])
    with pytest.raises(ReplayError, match="differ in logprob_kind"):
        replay.join([OPENING, turn(HISTORY, [8], logprob_kind="raw")])
    with pytest.raises(ReplayError, match=r"Turn 1.*layers"):
        replay.join([OPENING, turn(HISTORY, [8], routes=routes_of(HISTORY, layers=2))])
    assert replay.join([OPENING, turn(HISTORY, [8], logprob_kind=None)]).logprob_kind is None


def test_a_head_never_becomes_part_of_a_mask():
    head = Support.from_rows([[1, 2]], replayed=False)
    with pytest.warns(ReplayWarning, match="no sampling mask"):
        joined = replay.join([OPENING, turn(HISTORY, [8], support=head)])
    assert (rows_of(joined.support)[2:], joined.support.replayed) == ([[], [], []], True)
    assert not replay.join([replace(OPENING, support=None), turn(HISTORY, [8], support=head)]).support.replayed


def test_media_come_from_the_turn_that_saw_all_of_them():
    def images(*offsets):
        spans = {"image": [(offset, 1) for offset in offsets]}
        return {"placeholders": spans, "multi_modal_inputs": {"pixel_values": torch.ones(len(offsets), 3)}}

    opening = replace(OPENING, prompt_embeds=torch.ones(2, 4), **images(0))
    joined = replay.join([opening, turn(HISTORY, [8], **images(0, 4))])
    assert [span.offset for span in joined.placeholders["image"]] == [0, 4]
    assert (len(joined.multi_modal_inputs["pixel_values"]), len(joined.prompt_embeds)) == (2, 2)
    with pytest.raises(ReplayError, match="embeddings beyond"):
        replay.join([opening, turn(HISTORY, [8], prompt_embeds=torch.ones(6, 4))])


def test_an_assistant_mask_that_marks_nothing_is_warned_about():
    with pytest.warns(ReplayWarning, match="all 0.*generation"):
        joined = replay.join([OPENING, turn(HISTORY, [8], assistant_tokens_mask=[0] * 6)])
    assert joined.action_mask.tolist() == [False] * 4 + [True]
