import pytest
import torch

from replay import ReplayError
from replay.logprobs import LogitAdjustments, Truncation, linear_logprobs, token_logprobs
from replay.rollouts import Sampling, Support

LOGITS, TOKENS = torch.zeros(2, 5), torch.tensor([1, 2])
THREE_ROWS = [([1, 2, 3, 4], 1, [0, 1, 2], Sampling(1.0, top_k=2, presence_penalty=1.0))]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": torch.tensor([1, 2, 3])}, r"`logits` has shape \[2, 5\] and `tokens` \[3\]"),
        ({"tokens": TOKENS.float()}, "integer ids"),
        ({"logits": LOGITS.long()}, "floating-point"),
        ({"tokens": torch.tensor([1, -100])}, "Sampled token -100 in row 1 is outside the vocabulary of 5"),
        ({"support": Support.from_rows([[1], [2, 5]])}, "Support id 5 in row 1 is outside the vocabulary of 5"),
        ({"support": Support.from_rows([[], [0, 1]])}, "Sampled token 2 in row 1 is not in its support"),
        ({"support": Support.from_rows([[0], [2]])}, "Sampled token 1 in row 0 is not in its support"),
        ({"support": Support.from_rows([[1]])}, "`support` has 1 rows for 2 tokens"),
        ({"support": Support.empty(2), "replayed": torch.ones(3, dtype=torch.bool)}, "`replayed` has 3 rows"),
        ({"adjustments": LogitAdjustments.for_sequences(THREE_ROWS)}, "`adjustments` has 3 rows"),
        ({"truncation": Truncation.for_sequences(THREE_ROWS)}, "`truncation` has 3 rows"),
        ({"temperature": 0.0}, "positive and finite"),
        ({"temperature": torch.tensor([1.0, torch.nan])}, "positive and finite"),
        ({"temperature": torch.tensor([1.0, 0.0])}, "positive and finite"),
        ({"temperature": torch.ones(3)}, r"`temperature` has shape \[3\]"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ReplayError, match=message):
        token_logprobs(**{"logits": LOGITS, "tokens": TOKENS, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.zeros(3, 5)}, r"`weight` must be a floating-point \[V, 3\]"),
        ({"weight": torch.zeros(5, 3, dtype=torch.int8)}, "got torch.int8"),
        ({"weight": torch.zeros(5, 3, device="meta")}, "`weight` is on meta"),
        ({"bias": torch.zeros(3)}, r"`bias` must be \[5\]"),
        ({"hidden": torch.zeros(3, 3)}, "`hidden` has shape"),
    ],
)
def test_a_bad_head_is_named(changes, message):
    with pytest.raises(ReplayError, match=message):
        linear_logprobs(**{"hidden": torch.zeros(2, 3), "weight": torch.zeros(5, 3), "tokens": TOKENS, **changes})


@pytest.mark.parametrize("shape", [(), (1,), (2,), (2, 1), (2, 3), (6,)])
def test_temperature_shapes(shape):
    logits, tokens = torch.randn(2, 3, 5), torch.zeros(2, 3, dtype=torch.long)
    result = token_logprobs(logits, tokens, temperature=torch.full(shape, 0.5))
    torch.testing.assert_close(result.logprobs, (logits / 0.5).log_softmax(-1)[..., 0])


def test_bad_sequences_are_named():
    sampling = Sampling(1.0, presence_penalty=1.0)
    with pytest.raises(ReplayError, match="Unknown engine 'tgi'"):
        LogitAdjustments.for_sequences([([1, 2], 1, [0], sampling, "tgi")])
    with pytest.raises(ReplayError, match="completion indexes, from 0 to 0"):
        LogitAdjustments.for_sequences([([1, 2], 1, [1], sampling)])
