import pytest
import torch

from replay.logprobs import LogitAdjustments, Truncation, token_logprobs
from replay.rollouts import Sampling, Support
from tests.logprobs.engines import adjusted, survivors
from tests.logprobs.reference import assert_matches, random_case, softcap

SETTINGS = [
    Sampling(1.0, top_k=5),
    Sampling(1.0, top_k=1),
    Sampling(1.0, top_k=500),
    Sampling(1.0, top_p=0.8),
    Sampling(1.0, min_p=0.1),
    Sampling(1.0, top_k=6, top_p=0.7),
    Sampling(1.0, top_k=20, top_p=0.9, min_p=0.15),
    Sampling(1.0, top_k=8, top_p=0.9, presence_penalty=2.0, logit_bias={7: 5.0}),
    Sampling(1.0),
]


def one_row_each(settings, engine):
    return [([3, 4, 5], 1, [1], sampling, engine) for sampling in settings]


@pytest.mark.parametrize("entry", ["linear", "token", "frozen head"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS[4:8], SETTINGS[4:5]], ids=["all", "bounded", "min-p"])
def test_a_rebuilt_support_is_the_engines_plus_the_sampled_token(entry, engine, settings):
    settings = settings * 3
    case = random_case([0] * len(settings))
    case.weight.requires_grad_(entry != "frozen head")
    case.bias.requires_grad_(entry != "frozen head")
    logits = torch.stack(
        [adjusted(row, [3], [4], each, engine) for row, each in zip(softcap(case.logits()), settings, strict=True)]
    )
    case.tokens[::2] = logits.argmax(1)[::2]
    kept, rows = torch.zeros_like(logits, dtype=torch.bool), torch.arange(len(settings))
    for row, sampling in enumerate(settings):
        kept[row, survivors(logits[row] / case.temperature[row], sampling, engine)] = True
    added = ~kept[rows, case.tokens]
    kept[rows, case.tokens] = True

    sequences = one_row_each(settings, engine)
    result = case.score(
        "token" if entry == "token" else "linear",
        logit_transform=softcap,
        entropy_grad=entry != "frozen head",
        adjustments=LogitAdjustments.for_sequences(sequences),
        truncation=Truncation.for_sequences(sequences),
    )
    assert result.sampled_added.tolist() == added.tolist()
    assert result.support_sizes.tolist() == kept.sum(1).tolist()
    assert_matches(result, case.expected(logits, kept), case.leaves)


def rebuilt(probabilities, token, sampling, engine=None, **options):
    truncation = Truncation.for_sequences(one_row_each([sampling], engine))
    return token_logprobs(torch.tensor([probabilities]).log(), torch.tensor([token]), truncation=truncation, **options)


def test_equal_settings_give_the_engines_different_sets():
    """The first two hold 0.6 of everything, but 0.75 of what top-k leaves."""
    sampling, probabilities = Sampling(1.0, top_k=3, top_p=0.7), [0.35, 0.25, 0.2, 0.12, 0.08]
    assert rebuilt(probabilities, 0, sampling, "vllm").support_sizes.item() == 2
    assert rebuilt(probabilities, 0, sampling, "sglang").support_sizes.item() == 3


def test_ties_at_the_cut_are_all_kept():
    result = rebuilt([0.3, 0.2, 0.2, 0.2, 0.1], 3, Sampling(1.0, top_k=2))
    assert result.support_sizes.item() == 4
    assert not result.sampled_added.item()
    assert result.logprobs.exp().item() == pytest.approx(0.2 / 0.9)


def test_the_sampled_token_is_added_alone():
    result = rebuilt([0.5, 0.3, 0.15, 0.05], 3, Sampling(1.0, top_k=1))
    assert result.sampled_added.item()
    assert result.logprobs.exp().item() == pytest.approx(0.05 / 0.55)


def test_a_recorded_mask_wins_and_a_head_is_kept():
    probabilities, sampling = [0.5, 0.3, 0.15, 0.05], Sampling(1.0, top_k=1)
    masked = rebuilt(probabilities, 1, sampling, support=Support.from_rows([[1, 2]]))
    assert masked.logprobs.exp().item() == pytest.approx(0.3 / 0.45)
    assert not masked.sampled_added.item()
    headed = rebuilt(probabilities, 0, sampling, support=Support.from_rows([[0, 1]], replayed=False))
    assert headed.members.logprobs.exp().tolist() == pytest.approx([0.5 / 0.8, 0.3 / 0.8])


def test_neighbouring_floats_fall_on_their_own_sides_of_the_cut():
    for steps in range(4):
        values = (torch.tensor(1.0).view(torch.int32) + steps + torch.tensor([1, 0], dtype=torch.int32)).view(
            torch.float32
        )
        truncation = Truncation.for_sequences(one_row_each([Sampling(1.0, top_k=1)], None))
        result = token_logprobs(values[None], torch.tensor([0]), truncation=truncation)
        assert (result.support_sizes.item(), result.sampled_added.item()) == (1, False)


def test_untruncated_settings_need_no_rebuilding():
    assert Truncation.for_sequences(one_row_each([Sampling(0.5), None], "vllm")) is None
