"""RoPE that transformers rescales by the longest sequence in the batch."""

import pytest
import torch

import replay
from replay.scoring import check
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients

LIMIT, CLOSE = 16, {"atol": 5e-5, "rtol": 1e-4}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONG = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "factor": 4.0,
    "short_factor": [1.0] * 8,
    "long_factor": [8.0] * 8,
    "original_max_position_embeddings": LIMIT,
}
MODELS = {
    "longrope": lambda: tiny_model("llama", rope_parameters=dict(LONG), max_position_embeddings=4 * LIMIT),
    "dynamic": lambda: tiny_model("llama", rope_parameters=dict(DYNAMIC), max_position_embeddings=LIMIT),
    "by_layer_type": lambda: tiny_model(
        "gemma3_text",
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters={"sliding_attention": {"rope_type": "default"}, "full_attention": dict(DYNAMIC)},
        max_position_embeddings=LIMIT,
    ),
}


def experiences(*lengths, **fields):
    """The model reads `lengths` tokens of each, and they share their first six."""
    rows = [torch.cat([torch.arange(5, 11), torch.randint(5, 100, (length - 5,))]) for length in lengths]
    fixed = {"prompt_length": 4, "sampling": replay.Sampling(), **fields}
    return [replay.Experience(tokens=row, logprobs=[-1.0] * (len(row) - 4), **fixed) for row in rows]


@pytest.mark.parametrize("layout", ["padded", "packed", "shared"])
@pytest.mark.parametrize("kind", MODELS)
def test_each_sequence_gets_what_a_fresh_model_gives_it_alone(kind, layout):
    model, reference, samples = MODELS[kind](), MODELS[kind](), experiences(9, LIMIT, LIMIT + 1, 30, 30)
    # From short to long, the stock model never keeps frequencies from an earlier, longer call.
    expected = dense_logprobs(reference, replay.collate(samples))
    replay.score(model, replay.collate(samples[:1]))
    for chosen in ([1], [2, 0], [0, 1, 2, 3, 4]):
        model(input_ids=torch.full((1, 50), 7))
        batch = replay.collate(samples[row] for row in chosen)
        logprobs = replay.score(model, batch, layout=layout).logprobs
        torch.testing.assert_close(logprobs, expected[chosen, : logprobs.shape[1]].float(), **CLOSE)
    torch.testing.assert_close(gradients(model, logprobs), gradients(reference, expected), **CLOSE)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_dynamic_rope_takes_the_one_base_that_the_engines_use(engine):
    base = 1e4 * (4.0 * 4.0 - 3.0) ** (16 / 14)
    reference = tiny_model("llama", rope_parameters={"rope_type": "default", "rope_theta": base})
    batch = replay.collate(experiences(9, 30, engine=engine))
    actual = replay.score(MODELS["dynamic"](), batch).logprobs
    torch.testing.assert_close(actual, dense_logprobs(reference, batch).float(), **CLOSE)


def test_longrope_from_vllm_names_the_setting_that_decides_its_factors():
    with pytest.warns(replay.ReplayWarning, match="LongRoPE.*--max-model-len"):
        replay.score(MODELS["longrope"](), replay.collate(experiences(9, engine="vllm")))


def test_a_rotary_embedding_in_the_layers_is_refused_past_its_limit():
    model, (short, long) = MODELS["dynamic"](), experiences(9, 30)
    model.model.layers[0].rotary_emb = type(model.model.rotary_emb)(model.config)
    assert replay.score(model, replay.collate([short])).logprobs.isfinite().all()
    for call in (check, lambda model, data: replay.score(model, replay.collate(data))):
        with pytest.raises(replay.ReplayError, match="dynamic RoPE"):
            call(model, [short, long])
