"""`replay.generate`, against what the stock `generate` returns and against `score`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GenerationConfig, StoppingCriteria, TemperatureLogitsWarper

import replay
from replay import ReplayError, ReplayWarning, Sampling
from tests.models import ON_5_17, tiny_model
from tests.scoring.test_media import image_experience, vision_language_moe

PROMPTS = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
MASK = (PROMPTS > 0).long()
ENDS = list(range(20, 40))
OPTIONS = {"do_sample": True, "max_new_tokens": 6, "num_return_sequences": 3, "eos_token_id": ENDS, "pad_token_id": 0}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def generate(model, **options):
    torch.manual_seed(1)
    return replay.generate(model, PROMPTS, **{"attention_mask": MASK} | OPTIONS | options)


def assert_replays(model, experiences, replayed_share=1):
    batch = replay.collate(experiences)
    scores = replay.score(model, batch)
    torch.testing.assert_close(scores.logprobs, batch.sampler_logprobs, atol=2e-5, rtol=0)
    if replayed_share:
        assert scores.metrics["routing/replayed_share"] == pytest.approx(replayed_share)
        assert scores.metrics["routing/disagreement"] == 0


def odd_tokens_only(input_ids, scores):
    scores[:, ::2] = -torch.inf
    return scores


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ({}, Sampling(top_k=50)),
        ({"attention_mask": None}, Sampling(top_k=50)),
        ({"top_k": 0, "temperature": 0.7}, Sampling(0.7)),
        ({"top_k": 1000}, Sampling(top_k=1000)),
        ({"top_k": 9, "top_p": 0.8, "min_p": 0.1, "temperature": 1.3}, Sampling(1.3, 9, 0.8, min_p=0.1)),
        pytest.param(
            {"repetition_penalty": 1.5, "top_k": 0},
            Sampling(repetition_penalty=1.5),
            marks=pytest.mark.xfail(ON_5_17, reason="it penalises padding"),
        ),
        ({"sequence_bias": [[[50], 2.0]], "renormalize_logits": True}, Sampling(top_k=50, logit_bias={50: 2})),
        ({"top_k": 0, "min_new_tokens": 1}, Sampling()),
        ({"top_k": 0, "typical_p": 0.5, "no_repeat_ngram_size": 1, "forced_eos_token_id": 20}, Sampling()),
        ({"top_k": 0, "logits_processor": [odd_tokens_only, TemperatureLogitsWarper(0.5)]}, Sampling(0.5)),
        ({"use_cache": False}, Sampling(top_k=50)),
        ({"prefill_chunk_size": 2}, Sampling(top_k=50)),
        ({"cache_implementation": "static"}, Sampling(top_k=50)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_it_records_what_the_stock_call_draws_and_score_agrees(model, options, sampling):
    experiences = generate(model, **options)
    torch.manual_seed(1)
    options = {"attention_mask": MASK} | OPTIONS | options
    stock = model.generate(PROMPTS, **options, output_scores=True, return_dict_in_generate=True)
    distributions = torch.stack(stock.scores, 1).log_softmax(-1)
    for row, each in enumerate(experiences):
        drawn = stock.sequences[row, 5:].tolist()
        drawn = drawn[: next((n + 1 for n, token in enumerate(drawn) if token in ENDS), None)]
        assert each.tokens.tolist() == [token for token in PROMPTS[row // 3].tolist() if token] + drawn
        assert (each.sampling, each.finish_reason) == (sampling, "stop" if drawn[-1] in ENDS else "length")
        expected = distributions[row, : len(drawn)]
        assert each.logprobs.equal(expected[range(len(drawn)), drawn])
        kept = expected.isfinite() & (expected.isinf().any(1, keepdim=True) | sampling.truncates)
        assert (each.support is not None) == kept.any()
        if each.support is not None:
            assert each.support.ids.tolist() == kept.nonzero()[:, 1].tolist()
            assert each.support.counts.tolist() == kept.sum(1).tolist()
            assert each.support.logprobs.equal(expected[kept])
    assert len({each.completion_length for each in experiences}) > 1
    assert replay.collate(experiences).groups.tolist() == [0, 0, 0, 1, 1, 1]
    assert_replays(model, experiences)


def test_the_checkpoints_settings_apply_and_the_model_is_left_as_it_was():
    model = tiny_model("llama")
    model.generation_config = GenerationConfig(do_sample=True, temperature=0.6, top_p=0.9, max_new_tokens=3)
    before = set(vars(model))
    (each,) = replay.generate(model, PROMPTS[1:])
    assert (each.sampling, each.routed_experts, each.completion_length) == (Sampling(0.6, 50, 0.9), None, 3)
    assert set(vars(model)) == before and not model._forward_hooks
    assert_replays(model, [each], replayed_share=0)


def test_greedy_decoding_says_so(model):
    assert all(each.sampling.greedy for each in generate(model, do_sample=False, num_return_sequences=1))


def test_a_model_in_training_keeps_its_cache_and_its_gradient_checkpointing():
    (model := tiny_model().train()).gradient_checkpointing_enable()
    assert_replays(model, generate(model))
    assert all(layer.gradient_checkpointing for layer in model.model.layers)


def test_adapters_apply():
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    assert_replays(model, generate(model))


def test_a_stopping_criterion_ends_its_own_rows_and_a_pad_that_is_eos_is_kept(model):
    class FirstRowAfterTwo(StoppingCriteria):
        def __call__(self, input_ids, scores):
            return (torch.arange(len(input_ids)) == 0) & (input_ids.shape[1] == 7)

    experiences = generate(model, stopping_criteria=[FirstRowAfterTwo()], eos_token_id=None)
    assert [(each.completion_length, each.finish_reason) for each in experiences] == [(2, "stop")] + [(6, "length")] * 5
    ended = generate(model, eos_token_id=50, pad_token_id=50, sequence_bias=[[[50], 50.0]])
    assert [each.tokens[each.prompt_length :].tolist() for each in ended] == [[50]] * 6


def test_what_a_given_cache_covers_has_no_routes(model):
    with torch.no_grad():
        cache = model(PROMPTS[1:, :3], use_cache=True).past_key_values
    (each,) = replay.generate(model, PROMPTS[1:], past_key_values=cache, do_sample=True, max_new_tokens=4)
    assert (each.routed_experts >= 0).any(2).any(1).tolist() == [False] * 3 + [True] * 5
    assert_replays(model, [each], replayed_share=5 / 8)


def test_a_support_past_the_limit_is_left_out_with_a_warning(model):
    with pytest.warns(ReplayWarning, match="max_support=49"):
        experiences = generate(model, max_support=49)
    with pytest.raises(ReplayError, match="rebuild_support"):
        replay.score(model, replay.collate(experiences))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 3}, "beam sample"),
        ({"prompt_lookup_num_tokens": 2, "num_return_sequences": 1}, "assisted generation"),
        ({"logits_processor": [lambda ids, scores: scores.mul_(2)]}, "changes the odds"),
        ({"exponential_decay_length_penalty": (1, 2.0)}, "ExponentialDecayLengthPenalty"),
        ({"attention_mask": MASK.flip(1)}, "padded on the right"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"inputs_embeds": torch.zeros(2, 5, 32)}, "inputs_embeds"),
        ({"pixel_values": torch.zeros(2, 3)}, "one prompt at a time"),
    ],
)
def test_what_cannot_be_replayed_is_refused(model, options, message):
    before = set(vars(model))
    with pytest.raises(ReplayError, match=message):
        generate(model, **options)
    assert set(vars(model)) == before and not model._forward_hooks


def test_one_prompt_may_hold_an_image():
    model = vision_language_moe(seed=0)
    prompt = image_experience(model, (2, 4), [7])
    options = {"do_sample": True, "max_new_tokens": 3, "num_return_sequences": 2, "suppress_tokens": [120, 123]}
    assert_replays(model, replay.generate(model, prompt.tokens[None, :-1], **prompt.multi_modal_inputs, **options))
