from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

import replay
from replay.scoring import attention
from replay.scoring.attention import TreeAttention, TreeMask
from replay.scoring.layouts import pack_shared
from replay.scoring.planning import pads
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences
from tests.scoring.test_score import TensorShapes


def random_tree(seed):
    """Sequences that fork from, repeat and extend each other."""
    random = np.random.default_rng(seed)
    sequences = [random.integers(0, 3, random.integers(1, 20))]
    for _ in range(7):
        parent = sequences[random.integers(len(sequences))]
        kept = parent[: random.integers(0, len(parent) + 1)]
        sequences.append(np.concatenate([kept, random.integers(0, 3, random.integers(0 if len(kept) else 1, 15))]))
    return sequences


@pytest.mark.parametrize("seed", range(20))
def test_a_pack_holds_each_distinct_prefix_once(seed):
    sequences = random_tree(seed)
    pack, slot_of = pack_shared(sequences), {}
    for sequence, slots in zip(sequences, pack.slots, strict=True):
        assert pack.positions[slots].tolist() == list(range(len(sequence)))
        for length, slot in enumerate(slots, start=1):
            assert slot_of.setdefault(tuple(sequence[:length]), slot) == slot
    assert sorted(slot_of.values()) == list(range(len(pack)))


def test_only_positions_whose_routes_agree_as_sets_are_shared():
    tokens, routes = np.arange(6), np.tile([1, 2], (6, 1, 1))
    reordered, forked = routes[..., ::-1], routes.copy()
    forked[3] = [1, 5]
    pack = pack_shared([tokens] * 4, [routes, reordered, forked, forked])
    assert [slots.tolist() for slots in pack.slots] == [[0, 1, 2, 3, 4, 5]] * 2 + [[0, 1, 2, 6, 7, 8]] * 2


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("block", [1, 5, 256])
@pytest.mark.parametrize("seed", range(4))
def test_tree_attention_equals_attention_over_each_sequence(monkeypatch, seed, block, window):
    monkeypatch.setitem(attention._BLOCK_TOKENS, "cpu", block)
    pack = pack_shared(random_tree(seed))
    states = torch.randn(3, 1, 2, len(pack), 4, dtype=torch.float64, requires_grad=True)
    mask = TreeMask.of(TreeAttention(pack, window, torch.device("cpu")))
    attended = F.scaled_dot_product_attention(*states, attn_mask=mask[:, :, :, : len(pack)].to("cpu"), scale=0.3)
    assert not mask.attention.was_made_dense

    expected = []
    for slots in pack.slots:
        query, key, value = states[..., slots, :]
        distance = torch.arange(len(slots))[:, None] - torch.arange(len(slots))
        scores = (0.3 * query @ key.mT).masked_fill((distance < 0) | (distance >= (window or 99)), -torch.inf)
        expected.append(scores.softmax(-1) @ value)
    expected, every_slot = torch.cat(expected, dim=2), np.concatenate(pack.slots)
    actual, upstream = attended[:, :, every_slot], torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, states, upstream) for output in (actual, expected)))
    torch.testing.assert_close(F.scaled_dot_product_attention(*states, attn_mask=mask.clone(), scale=0.3), attended)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_does_not_write_out_the_mask_among_its_arguments(reentrant):
    mask = TreeMask.of(TreeAttention(pack_shared(random_tree(0)), None, torch.device("cpu")))
    states = torch.randn(3, 1, 2, mask.shape[-1], 4, requires_grad=True)
    mask.get_device()  # as a checkpoint does on a GPU
    checkpoint(F.scaled_dot_product_attention, *states, mask, use_reentrant=reentrant).sum().backward()
    assert not mask.attention.was_made_dense


@pytest.mark.parametrize("layout", ["packed", "shared"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mixtral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt_oss", {"sliding_window": 4}),
        ("deepseek_v3", {"first_k_dense_replace": 1}),
    ],
)
def test_packs_equal_the_stock_model_with_sliding_windows_and_eager_attention(family, config, layout):
    model = tiny_model(family, **config)
    batch = replay.collate(sample_experiences(tiny_model(family, seed=1, **config), lengths=(2, 6)))
    logprobs, expected = replay.score(model, batch, layout=layout).logprobs, dense_logprobs(model, batch)
    torch.testing.assert_close(logprobs, expected.float())
    torch.testing.assert_close(gradients(model, logprobs), gradients(model, expected), atol=5e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def experiences():
    return sample_experiences(tiny_model(seed=1))


def tokens_computed(model, batch):
    sizes = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, args, __: sizes.append(args[0].numel()))
    replay.score(model, batch)
    hook.remove()
    return sizes[-1]


def test_auto_computes_a_groups_prompt_once_unless_its_routes_differ(experiences):
    model, group = tiny_model(), experiences[3:]
    prefixes = {tuple(each.tokens[:length].tolist()) for each in group for length in range(1, len(each.tokens))}
    assert tokens_computed(model, replay.collate(group)) == len(prefixes)

    rerouted = group[0].routed_experts.clone()
    rerouted[2] = (rerouted[2] + 1) % 8
    batch = replay.collate([replace(group[0], routed_experts=rerouted), *group[1:]])
    assert tokens_computed(model, batch) >= len(prefixes) + group[0].prompt_length - 2
    torch.testing.assert_close(replay.score(model, batch).logprobs, dense_logprobs(model, batch).float())


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
@pytest.mark.parametrize("lengths", [(40, 40, 40), (40, 39, 34), (40, 3, 3, 3)])
def test_auto_computes_no_more_slots_than_pads_says_to_charge(kind, lengths):
    model = tiny_model("llama")
    model.set_attn_implementation(kind)
    batch = replay.collate(
        replay.Experience(
            tokens=[3 + row] * length, prompt_length=length - 1, logprobs=[-1.0], sampling=replay.Sampling()
        )
        for row, length in enumerate(lengths)
    )
    assert [pads(model, layout) for layout in ("auto", "padded", "shared")] == [kind == "eager", True, False]
    assert tokens_computed(model, batch) <= (len(lengths) * max(lengths) if kind == "eager" else sum(lengths))


def test_no_tensor_grows_with_the_square_of_the_pack():
    model = tiny_model("llama", num_hidden_layers=1)
    sequences = [torch.randint(3, 128, (length,)) for length in [*range(20, 80), 400]]
    batch = replay.collate(
        replay.Experience(tokens=tokens, prompt_length=len(tokens) - 1, logprobs=[-1.0], sampling=replay.Sampling())
        for tokens in sequences
    )
    with TensorShapes() as shapes:
        scores = replay.score(model, batch)
        scores.logprobs.sum().backward()
    assert scores.layout == "shared"
    # The one exception is the mask's stand-in, a single element viewed as [1, 1, N, N].
    sizes = sorted(torch.Size(shape).numel() for shape in shapes.seen)
    assert sizes[-2] < 100 * sum(map(len, sequences))


@pytest.mark.parametrize("family", ["qwen3_next", "jamba", "lfm2_moe", "deepseek_v32", "llama4_text"])
def test_models_that_a_mask_cannot_keep_apart_are_padded(family):
    model = tiny_model(family)
    batch = replay.collate(sample_experiences(model, lengths=(1, 2)))
    with pytest.warns(replay.ReplayWarning, match="are padded because"):
        scores = replay.score(model, batch)
    assert (scores.layout, scores.metrics["fallback/padded_layout"]) == ("padded", 1)
    torch.testing.assert_close(scores.logprobs, batch.sampler_logprobs)
    with pytest.raises(replay.ReplayError, match="not safe for this model"):
        replay.score(model, batch, layout="packed")


def test_the_live_check_finds_a_faint_leak_that_the_config_does_not_declare(experiences):
    model = tiny_model()
    model.model.norm.register_forward_hook(lambda _, __, hidden: hidden + 3e-5 * hidden.cumsum(dim=1))
    with pytest.raises(replay.ReplayError, match="one sequence changed the hidden states of another"):
        replay.score(model, replay.collate(experiences), layout="packed")


def test_the_live_check_finds_a_window_that_the_model_does_not_use(experiences):
    model = tiny_model("llama")
    model.config.sliding_window = 100
    batch = replay.collate(replace(experience, routed_experts=None) for experience in experiences)
    with pytest.raises(replay.ReplayError, match="packing changed its hidden states"):
        replay.score(model, batch, layout="shared")


def test_a_context_shorter_than_the_live_check_is_padded():
    model = tiny_model("gpt2", max_position_embeddings=8)
    batch = replay.collate(sample_experiences(model, prompts=1, lengths=(1, 2)))
    with pytest.warns(replay.ReplayWarning, match="context is too short"):
        torch.testing.assert_close(replay.score(model, batch).logprobs, batch.sampler_logprobs)


def test_the_models_own_auxiliary_loss_does_not_stand_in_the_way_of_a_pack(experiences):
    batch = replay.collate(experiences)
    scores = replay.score(tiny_model(output_router_logits=True), batch, layout="shared")
    torch.testing.assert_close(scores.logprobs, dense_logprobs(tiny_model(), batch).float())


def variable_length_attention(module, query, key, value, attention_mask, scaling=None, cu_seq_lens_q=None, **_):
    """Takes boundaries instead of a mask, as FlashAttention does."""
    lengths = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
    sequences = zip(*(states.split(lengths, dim=2) for states in (query, key, value)), strict=True)
    parts = [F.scaled_dot_product_attention(*each, is_causal=True, scale=scaling) for each in sequences]
    return torch.cat(parts, dim=2).transpose(1, 2), None


def test_a_variable_length_kernel_gets_sequence_boundaries(experiences):
    AttentionInterface.register("variable_length", variable_length_attention)
    model, batch = tiny_model(), replay.collate(experiences)
    expected = dense_logprobs(model, batch)
    assert replay.score(model, batch).layout == "shared"
    model.set_attn_implementation("variable_length")
    scores = replay.score(model, batch)
    assert scores.layout == "packed"
    torch.testing.assert_close(scores.logprobs, expected.float())
    with pytest.raises(replay.ReplayError, match='attn_implementation="sdpa"'):
        replay.score(model, batch, layout="shared")
