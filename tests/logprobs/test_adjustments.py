import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from replay.logprobs import LogitAdjustments, SampledSequence, token_logprobs
from replay.rollouts import Sampling
from tests.logprobs.engines import adjusted
from tests.logprobs.reference import assert_matches, random_case, softcap

EVERYTHING = Sampling(
    1.0, repetition_penalty=1.7, presence_penalty=0.6, frequency_penalty=-0.3, logit_bias={0: 2.5, 3: -4.0, 60: 1.0}
)


def expected_logits(logits, sequences):
    rows = []
    for tokens, prompt_length, scored, sampling, engine, turn_starts in sequences:
        for index in scored:
            start = prompt_length + max([0, *(each for each in turn_starts if each <= index)])
            prompt, output = tokens[:start], tokens[start : prompt_length + index]
            row = logits[len(rows)]
            rows.append(row if sampling is None else adjusted(row, prompt, output, sampling, engine))
    return torch.stack(rows)


@pytest.mark.parametrize("entry", ["linear", "token", "frozen head"])
@pytest.mark.parametrize("size", [0, 40], ids=["full", "support"])
def test_each_sequence_follows_its_own_engine_and_history(entry, size):
    def history():
        return torch.tensor([0, 3, 5, 17, 33])[torch.randint(5, (11,))].tolist()

    sequences = [
        SampledSequence(history(), 3, [0, 1, 4, 7], EVERYTHING, "vllm"),
        SampledSequence(history(), 2, [], EVERYTHING, "vllm"),
        SampledSequence(history(), 4, [0, 6], None),
        SampledSequence(history(), 3, [0, 2, 7], EVERYTHING, "sglang"),
        SampledSequence(history(), 2, [0, 2, 5, 6, 8], EVERYTHING, "sglang", turn_starts=[5]),
        SampledSequence(history(), 2, [1, 5, 8], EVERYTHING, None, turn_starts=[0, 5]),
        SampledSequence(history(), 5, [3], Sampling(1.0, logit_bias={5: 3.0})),
    ]
    case = random_case([size] * 18)
    case.weight.requires_grad_(entry != "frozen head")
    case.bias.requires_grad_(entry != "frozen head")
    result = case.score(
        "token" if entry == "token" else "linear",
        logit_transform=softcap,
        adjustments=LogitAdjustments.for_sequences(sequences),
    )
    assert_matches(result, case.expected(expected_logits(softcap(case.logits()), sequences)), case.leaves)


def test_the_engines_differ_as_worked_by_hand():
    """Token 0 is in the prompt, token 1 was generated twice, and every logit starts at 1."""
    sampling = Sampling(1.0, repetition_penalty=2.0, presence_penalty=1.0, frequency_penalty=0.5, logit_bias={1: 3.0})
    by_engine = {"vllm": [1 / 2, (1 + 3) / 2 - 2, 1.0], "sglang": [1.0, (1 - 2) * 2 + 3, 1.0]}
    for engine, expected in by_engine.items():
        adjustments = LogitAdjustments.for_sequences([([0, 1, 1, 2], 1, [2], sampling, engine)])
        assert adjustments.apply(torch.ones(3), torch.zeros(3, dtype=torch.long), torch.arange(3)).tolist() == expected


def test_the_default_repetition_penalty_is_that_of_transformers():
    tokens, logits = torch.randint(20, (12,)), torch.randn(8, 20)
    adjustments = LogitAdjustments.for_sequences([(tokens, 4, range(8), Sampling(1.0, repetition_penalty=1.3))])
    penalise = RepetitionPenaltyLogitsProcessor(1.3)
    expected = torch.cat([penalise(tokens[None, : 4 + row], logits[None, row]) for row in range(8)]).log_softmax(1)
    result = token_logprobs(logits, tokens[4:], adjustments=adjustments)
    torch.testing.assert_close(result.logprobs, expected[range(8), tokens[4:]])


def test_neutral_settings_need_no_adjustments():
    assert LogitAdjustments.for_sequences([([1, 2], 1, [0], Sampling(0.7, top_k=3)), ([1, 2], 1, [0], None)]) is None


def test_memory_is_linear_in_the_length():
    length = 40_000
    adjustments = LogitAdjustments.for_sequences([(torch.randperm(length), 1, range(length - 1), EVERYTHING)])
    assert sum(getattr(value, "nbytes", 0) for value in vars(adjustments).values()) < 100 * length
