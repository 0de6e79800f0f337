"""Fitting an engine's payload to a model's layers."""

import pytest
import torch

from replay.errors import ReplayError, ReplayWarning
from replay.routing import Routers

ROUTERS = Routers(num_layers=4, moe_layers=(1, 3), top_k=3, num_experts=8)
ORIGIN = "rollouts.jsonl line 3, sample 1"
MISSING = [-1, -1, -1]
pytestmark = pytest.mark.filterwarnings("error")


def payload(dtype=torch.int64):
    """Two tokens, as an engine sends them: zeros on the dense layers 0 and 2."""
    zeros = [0, 0, 0]
    return torch.tensor([[zeros, [0, 1, 2], zeros, [7, 3, 5]], [zeros, [4, 0, 6], zeros, [2, 1, 7]]], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("layers", [slice(None), slice(1, None, 2)])
def test_both_layer_axes_give_the_same_routes(dtype, layers):
    routes = ROUTERS.align(payload(dtype)[:, layers], ORIGIN)
    assert routes.dtype == torch.int16
    assert routes.tolist() == [[MISSING, [0, 1, 2], MISSING, [7, 3, 5]], [MISSING, [4, 0, 6], MISSING, [2, 1, 7]]]


def test_the_payload_is_left_unchanged():
    ids = payload(torch.int16)
    ROUTERS.align(ids, ORIGIN)
    assert torch.equal(ids, payload(torch.int16))


def test_unrecorded_tokens_and_empty_sequences_pass():
    ids = payload()
    ids[0] = -1
    assert ROUTERS.align(ids, ORIGIN)[0].tolist() == [MISSING] * 4
    assert (ROUTERS.align(torch.full_like(ids, -1), ORIGIN) == -1).all()
    assert ROUTERS.align(ids[:0], ORIGIN).shape == (0, 4, 3)


def test_a_layer_that_the_engine_did_not_capture_is_left_to_its_router():
    ids = payload()
    ids[:, 1] = 0
    ids[0] = -1
    with pytest.warns(ReplayWarning, match=r"layers \[1\] at zero"):
        routes = ROUTERS.align(ids, ORIGIN)
    assert routes[1].tolist() == [MISSING, MISSING, MISSING, [2, 1, 7]]


def test_with_one_expert_per_token_zero_is_an_expert():
    routes = Routers(2, (1,), top_k=1, num_experts=4).align(torch.zeros(3, 2, 1, dtype=torch.uint8), ORIGIN)
    assert routes.flatten().tolist() == [-1, 0] * 3


def test_a_hash_table_may_repeat_an_expert():
    ids = torch.tensor([[[5, 5], [1, 2]]])
    assert Routers(2, (0, 1), 2, 8, hash_layers=(0,)).align(ids, ORIGIN).tolist() == ids.tolist()


def test_ids_on_dense_layers_are_ignored_aloud():
    ids = payload()
    ids[:, 2] = ids[:, 1]
    with pytest.warns(ReplayWarning, match=r"layers \[2\], which are dense"):
        assert torch.equal(ROUTERS.align(ids, ORIGIN), ROUTERS.align(payload(), ORIGIN))


def with_row(row):
    ids = payload()
    ids[1, 3] = torch.tensor(row)
    return ids


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (payload()[:, :3], "3 layers"),
        (payload()[..., :2], "2 experts per token, but the model uses 3"),
        (payload().float(), "must be integers"),
        (payload()[0], "must be integers"),
        (with_row([1, 2, 8]), "id 8 at position 1, layer 3 is out of range"),
        (with_row([1, 2, -2]), "id -2"),
        (with_row([1, 2, 65539]), "id 65539"),
        (with_row([1, 2, 255]).to(torch.uint8), "id 255"),
        (with_row([1, 2, 1]), "position 1, layer 3 repeats an expert"),
        (with_row([0, 0, 0]), "repeats an expert"),
        (with_row([1, -1, 2]), "mixes -1"),
        (payload() * 0, "all zeros"),
        (payload()[:, [1, 3, 0, 2]], r"dense layers \[0\] and none on MoE layers \[3\]"),
    ],
)
def test_bad_routes_name_the_sample_and_the_cause(ids, cause):
    with pytest.raises(ReplayError, match=f"{ORIGIN}: .*{cause}"):
        ROUTERS.align(ids, ORIGIN)
