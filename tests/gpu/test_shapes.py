"""The kernels and the layouts at real models' widths, where tiles, alignment and fused attention come into play."""

import copy

import pytest
import torch

import replay
from benchmarks import granite
from benchmarks.models import GRANITE, QWEN, granite_shaped, qwen_shaped
from benchmarks.timing import sized
from tests.logprobs.kernel_cases import scored_by_kernels
from tests.logprobs.reference import assert_matches, random_case
from tests.rollout_factory import gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("shape", [GRANITE, QWEN], ids=["granite", "qwen"])
@pytest.mark.parametrize("sizes", [[1, 2, 5, 50], [1, 0, 17]], ids=["supports", "mixed"])
def test_kernels_match_float64(shape, sizes, device):
    vocabulary, width = sized((shape["vocab_size"], shape["hidden_size"]), (61, 24))
    rows = sizes * sized(32, 1)
    case = random_case(rows, vocabulary=vocabulary, width=width, dtype=torch.bfloat16, bias=False, device=device)
    result = case.score() if device.type == "cuda" else scored_by_kernels(case)
    assert not result.kernel_fallback
    assert_matches(result, case.expected(), case.leaves, rounded_terms=True)


@pytest.mark.parametrize("build", [granite_shaped, qwen_shaped], ids=["granite", "qwen"])
def test_every_layout_gives_the_padded_gradients(build, device):
    """In bf16, a layout may be about as far from the padded fp32 result as the padded bf16 one is."""
    half = build(device, torch.bfloat16, num_hidden_layers=2, vocab_size=sized(GRANITE["vocab_size"], 2000))
    for name, weight in half.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight.data *= 4  # Fresh weights attend evenly, which would hide a wrong position.
    exact = copy.deepcopy(half).float()
    # Groups that share a short prompt, one of them with completions of up to 2,400 tokens.
    rollouts = [*granite.long_experiences(4, sized(1400, 30)), *granite.experiences()[4 : sized(24, 8)]]
    batch = replay.collate(granite.fitted(rollouts, half.config))

    def results(model, layout):
        scores = replay.score(model, batch, layout=layout)
        assert scores.layout == layout
        return {"logprobs": scores.logprobs.detach(), **gradients(model, scores.logprobs)}

    expected = results(exact, "padded")

    def errors(model, layout):
        found = results(model, layout)
        return {name: float((found[name].float() - value).norm() / value.norm()) for name, value in expected.items()}

    rounding = errors(half, "padded")
    assert max(rounding.values()) < 0.1, rounding
    for layout in ("packed", "shared"):
        assert {name: error for name, error in errors(exact, layout).items() if not error < 1e-3} == {}, layout
        in_bf16 = errors(half, layout)
        assert {name: error for name, error in in_bf16.items() if not error < 3 * rounding[name]} == {}, layout
