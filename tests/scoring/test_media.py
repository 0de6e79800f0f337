from dataclasses import replace

import pytest
import torch
from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

import replay
from tests.models import MOE_CONFIGS, randomise, tiny_model
from tests.rollout_factory import completion_logprobs, gradients, sample_experiences

IMAGE, IMAGE_START, IMAGE_END, VIDEO = 120, 121, 122, 123


def vision_language_moe(seed):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen3VLMoeConfig(
        text_config={**MOE_CONFIGS["qwen3_moe"], "rope_parameters": rope},
        vision_config={**vision, "patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=IMAGE_START,
        vision_end_token_id=IMAGE_END,
    )
    torch.manual_seed(seed)
    model = Qwen3VLMoeForConditionalGeneration(config).eval()
    randomise(model)
    return model


def own_forward(model, tokens, media):
    types = {"mm_token_type_ids": (tokens == IMAGE).long()[None]} if media else {}
    return model(input_ids=tokens[None], use_cache=False, **{**(media or {}), **types}).logits[0]


def image_experience(sampler, grid, completion):
    """What an engine returns for a prompt with one image of `grid` patches, plus the processor's tensors."""
    patches = grid[0] * grid[1]
    prompt = torch.tensor([5, IMAGE_START, *[IMAGE] * (patches // 4), IMAGE_END, 9] if patches else [5, 6, 9])
    media = {
        "pixel_values": torch.randn(patches, 24),
        "image_grid_thw": torch.tensor([[1, *grid]]),
        "mm_token_type_ids": (prompt == IMAGE).long()[None],
    }
    experience = replay.Experience(
        tokens=[*prompt.tolist(), *completion],
        prompt_length=len(prompt),
        logprobs=[-1.0] * len(completion),
        sampling=replay.Sampling(),
        multi_modal_inputs=media if patches else None,
        placeholders={"image": [{"offset": 2, "length": patches // 4}]} if patches else None,
    )
    with torch.no_grad(), replay.record_routes(sampler) as run:
        logits = own_forward(sampler, experience.tokens[:-1], experience.multi_modal_inputs)
    return replace(experience, routed_experts=run.routes[0], logprobs=completion_logprobs(logits, experience).float())


def test_a_vision_language_moe_from_saved_rollouts_to_gradients(tmp_path):
    pytest.importorskip("pyarrow")
    sampler, model = vision_language_moe(seed=1), vision_language_moe(seed=0)
    shapes = [((4, 4), [11, 12, 13]), ((0, 0), [14, 15]), ((2, 4), [16, 17, 18, 19, 20, 21])]
    replay.save([image_experience(sampler, *shape) for shape in shapes], tmp_path / "rollouts.parquet")
    batch = replay.collate(replay.load(tmp_path / "rollouts.parquet"))
    torch.testing.assert_close(replay.score(sampler, batch).logprobs, batch.sampler_logprobs)

    rows = []
    for experience in batch.experiences:
        with replay.force_routes(model, experience.routed_experts[None]):
            logits = own_forward(model, experience.tokens[:-1], experience.multi_modal_inputs)
        rows.append(completion_logprobs(logits, experience))
    expected, logprobs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), replay.score(model, batch).logprobs
    torch.testing.assert_close(logprobs, expected.float())
    actual = gradients(model, logprobs)
    torch.testing.assert_close(actual, gradients(model, expected), atol=5e-5, rtol=1e-4)
    assert actual["model.visual.patch_embed.proj.weight"].any()

    text_only = batch[[1, 1]]
    torch.testing.assert_close(replay.score(model, text_only).logprobs[0], rows[1].float())
    with pytest.raises(replay.ReplayError, match="token ids only"):
        replay.score(model, batch, layout="packed")
    with pytest.raises(replay.ReplayError, match="Set multi_modal_inputs"):
        replay.score(model, replay.collate([replace(batch.experiences[0], multi_modal_inputs=None)]))


def test_prompt_embeddings_equal_inputs_embeds():
    model = tiny_model("granitemoe", embedding_multiplier=3.0)
    whole, mixed, plain = sample_experiences(tiny_model("granitemoe", seed=1), prompts=1)
    whole = replace(whole, prompt_embeds=torch.randn(4, 32))
    mixed = replace(mixed, prompt_embeds=torch.randn(4, 32), is_token_ids=[True, False, False, True])
    rows = []
    for experience, embedded in [(whole, [0, 1, 2, 3]), (mixed, [1, 2]), (plain, [])]:
        embeds = model.get_input_embeddings()(experience.tokens[:-1]).clone()
        for position in embedded:
            embeds[position] = experience.prompt_embeds[position]
        with replay.force_routes(model, experience.routed_experts[None]):
            rows.append(completion_logprobs(model(inputs_embeds=embeds[None]).logits[0], experience))
    expected = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    logprobs = replay.score(model, replay.collate([whole, mixed, plain])).logprobs
    torch.testing.assert_close(logprobs, expected.float())
    torch.testing.assert_close(gradients(model, logprobs), gradients(model, expected), atol=5e-5, rtol=1e-4)

    with pytest.raises(replay.ReplayError, match="are 7 wide"):
        replay.score(model, replay.collate([replace(whole, prompt_embeds=torch.randn(4, 7))]))


@pytest.mark.parametrize("placeholder", [IMAGE, VIDEO])
@pytest.mark.parametrize("grid", [(4, 4), (0, 0)])
def test_a_sampled_placeholder_is_embedded_as_text(placeholder, grid):
    model, reference, twin = vision_language_moe(seed=0), vision_language_moe(seed=0), 77
    table = reference.get_input_embeddings().weight
    table.data[twin] = table.data[placeholder]  # an ordinary token that the reference reads as the placeholder
    ordinary, other = image_experience(reference, grid, [11, twin, 13]), image_experience(reference, (2, 4), [14])
    sampled = replace(ordinary, tokens=ordinary.tokens.masked_fill(ordinary.tokens == twin, placeholder))
    with replay.force_routes(reference, ordinary.routed_experts[None]):
        logits = own_forward(reference, ordinary.tokens[:-1], ordinary.multi_modal_inputs)
    expected, actual = completion_logprobs(logits, sampled), replay.score(model, replay.collate([sampled, other]))
    torch.testing.assert_close(actual.logprobs[0], expected.float())
    (actual.logprobs[0].sum() + expected.sum()).backward()
    torch.testing.assert_close(model.get_input_embeddings().weight.grad[placeholder], table.grad[twin])
    assert table.grad[twin].any()


def test_a_processor_that_saw_the_sampled_placeholder_changes_nothing():
    model = vision_language_moe(seed=0)
    sample = image_experience(model, (4, 4), [11, 12, 13])
    sample = replace(sample, tokens=sample.tokens.masked_fill(sample.tokens == 12, IMAGE))
    media = sample.multi_modal_inputs | {"mm_token_type_ids": (sample.tokens == IMAGE).long()[None]}
    logprobs = replay.score(model, replay.collate([sample, replace(sample, multi_modal_inputs=media)])).logprobs
    torch.testing.assert_close(logprobs[0], logprobs[1])
