"""The GPU's kernels, played by stand-ins that follow their contracts and share no code with `score`."""

import inspect
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, modeling_flash_attention_utils
from transformers.integrations import hub_kernels
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import replay
from benchmarks import operations
from replay.scoring import attention
from replay.scoring.attention import TreeAttention
from replay.scoring.layouts import pack_apart, pack_shared
from replay.scoring.planning import pads
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences
from tests.scoring.test_layouts import random_tree, tokens_computed

CPU, CLOSE = torch.device("cpu"), {"atol": 5e-5, "rtol": 1e-4}
VARLEN_SIGNATURE = inspect.signature(varlen.varlen_attn)
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}


def flash_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window_size, softcap=0, sinks=None
):
    """Causal FlashAttention on [tokens, heads, dim]: each sequence's last query lines up with its last key."""
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (len(q), len(k), len(v)) == (cu_seqlens_q[-1], cu_seqlens_k[-1], cu_seqlens_k[-1])
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    assert q.dtype == k.dtype == v.dtype and q.shape[2] == k.shape[2] == v.shape[2]
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    parts = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        scores = softmax_scale * torch.einsum("qhd,khd->hqk", q[a:b].double(), k[c:d].double())
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        distance = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        scores = scores.masked_fill(distance < 0, -torch.inf)
        if window_size[0] >= 0:
            scores = scores.masked_fill(distance > window_size[0], -torch.inf)
        if sinks is not None:  # one more score for each head, with no value
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, b - a, 1)], dim=2)
        parts.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : d - c], v[c:d].double()))
    return torch.cat(parts).to(q.dtype)


@pytest.fixture
def flash_calls(monkeypatch):
    """Sends the CPU down the GPU's path, and lists the keys of each call of `varlen_attn`."""
    calls = []

    def varlen_attn(*args, scale, window_size, **options):
        VARLEN_SIGNATURE.bind(*args, scale=scale, window_size=window_size, **options)
        assert args[0].dtype in attention._FLASH_DTYPES and args[0].shape[2] % 8 == 0 and window_size[1] == 0
        calls.append(args[1])
        return flash_varlen(*args, scale, window_size)

    varlen_attn.__signature__ = VARLEN_SIGNATURE
    monkeypatch.setattr(varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "_FLASH_DEVICES", ("cpu",))
    monkeypatch.setattr(attention, "_FLASH_DTYPES", (torch.bfloat16, torch.float32))
    attention._flash_works.cache_clear()
    yield calls
    attention._flash_works.cache_clear()


def attention_by_sequence(pack, window, query, key, value):
    """[1, heads, N, dim] in float64, from each whole sequence on its own."""
    attended = torch.zeros(*query.shape[:3], value.shape[3], dtype=torch.float64, device=query.device)
    for slots in pack.slots:
        distance = (torch.arange(len(slots))[:, None] - torch.arange(len(slots))).to(query.device)
        states = (each[:, :, slots].double() for each in (query, key, value))
        allowed = (distance >= 0) & (distance < (window or len(slots)))
        attended[:, :, slots] = F.scaled_dot_product_attention(*states, allowed, enable_gqa=True)
    return attended


@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize(("heads", "widths"), [(4, (8, 8)), (2, (12, 4))])
@pytest.mark.parametrize("seed", range(3))
def test_one_flash_call_equals_attention_over_each_sequence(flash_calls, seed, heads, widths, window):
    sequences = random_tree(seed)
    pack = pack_shared(sequences) if seed else pack_apart([len(each) for each in sequences])
    shapes = [(4, widths[0]), (heads, widths[0]), (heads, widths[1])]
    states = [torch.randn(1, count, len(pack), width, requires_grad=True) for count, width in shapes]
    tree = TreeAttention(pack, window, CPU)
    tree.attend(*states, enable_gqa=True)  # the first use checks the kernel
    flash_calls.clear()
    actual, expected = tree.attend(*states, enable_gqa=True), attention_by_sequence(pack, window, *states).float()
    (keys,) = flash_calls
    assert len(keys) <= sum(map(len, sequences))
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, states, upstream) for each in (actual, expected)), **CLOSE)


@pytest.mark.parametrize("window", [None, 4])
def test_the_real_varlen_attn_takes_the_call_and_its_backward(window):
    pack = pack_shared(random_tree(1))
    tree = TreeAttention(pack, window, torch.device("meta"))
    shapes = [(4, len(pack), 12), (2, len(tree.key_slots), 12), (2, len(tree.key_slots), 8)]
    states = [torch.empty(1, *shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    attended = tree.with_flash(*states, scale=0.3)
    assert attended.shape == (1, 4, len(pack), 8)
    assert [grad.shape[1:] for grad in torch.autograd.grad(attended.sum(), states)] == shapes


def test_segments_of_a_long_shared_prompt_take_no_quadratic_memory():
    tree = TreeAttention(pack_shared([np.repeat([0, ending], 1000) for ending in (1, 2)]), None, CPU)
    assert tree.bounds["cu_seq_lens_q"].tolist() == [0, 2000, 3000]
    assert tree.bounds["cu_seq_lens_k"].tolist() == [0, 2000, 4000]
    assert tree.key_slots.tolist() == [*range(2000), *range(1000), *range(2000, 3000)]


def ignores_the_window(*args, scale, window_size, **_):
    return flash_varlen(*args, scale, (-1, 0))


def forgets_a_gradient(query, key, *args, scale, window_size, **_):
    return flash_varlen(query, key.detach() + 0 * key, *args, scale, window_size)


@pytest.mark.parametrize("kernel", [ignores_the_window, forgets_a_gradient, varlen.varlen_attn])
def test_a_flash_kernel_that_is_wrong_or_missing_gives_way_to_blocks(monkeypatch, flash_calls, kernel):
    monkeypatch.setattr(varlen, "varlen_attn", kernel)  # the real one has no CPU kernel
    pack = pack_shared(random_tree(1))
    states = torch.randn(3, 1, 2, len(pack), 8)
    with pytest.warns(replay.ReplayWarning, match="varlen_attn failed its check"), torch.inference_mode():
        attended = TreeAttention(pack, 4, CPU).attend(*states)
    torch.testing.assert_close(attended, attention_by_sequence(pack, 4, *states).float())


def test_the_first_use_of_flash_may_be_in_a_checkpoint_under_autocast(flash_calls):
    pack = pack_shared(random_tree(1))
    states = torch.randn(3, 1, 2, len(pack), 8, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        attended = checkpoint(TreeAttention(pack, None, CPU).attend, *states, use_reentrant=False)
    expected = attention_by_sequence(pack, None, *states)
    actual, expected = (torch.autograd.grad(each.sum(), states) for each in (attended, expected))
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.03)
    assert [keys.dtype for keys in flash_calls] == [torch.bfloat16] * 4  # two checks, the forward pass and its rerun


def test_dropout_and_float64_stay_off_flash(flash_calls):
    tree = TreeAttention(pack := pack_shared(random_tree(1)), None, CPU)
    states = torch.randn(3, 1, 2, len(pack), 8)
    assert not torch.allclose(tree.attend(*states, dropout_p=0.5).double(), tree.attend(*states.double()), atol=0.1)
    assert flash_calls == []


@pytest.fixture(scope="module")
def batch():
    return replay.collate(sample_experiences(tiny_model("mixtral", seed=1)))


def assert_equals_dense(model, reference, batch, layout):
    scores, expected = replay.score(model, batch), dense_logprobs(reference, batch)
    with torch.no_grad():
        replay.score(model, batch[1:4])  # another pack comes between the forward pass and its backward pass
    assert scores.layout == layout
    torch.testing.assert_close(scores.logprobs, expected.float(), **CLOSE)
    torch.testing.assert_close(gradients(model, scores.logprobs), gradients(reference, expected), **CLOSE)


@pytest.mark.parametrize("window", [None, 4])
def test_an_sdpa_model_gathers_each_key_head_once_for_flash(flash_calls, batch, window):
    model = tiny_model("mixtral", sliding_window=window, **GROUPED)
    assert_equals_dense(model, model, batch, "shared")
    assert {keys.shape[1] for keys in flash_calls} == {2}


@pytest.mark.parametrize(("layout", "allowed"), [("padded", 1), ("packed", 1), ("shared", 7)])
def test_replay_adds_few_operations_to_a_layer(layout, allowed):
    """One gathers the forced experts' scores. Sharing gathers keys and values, each in one and back in two."""

    def added(layers):
        model, batch = operations.narrow_granite(layers), operations.rollouts(layers)
        step = partial(operations.replayed, layout=layout)
        step(model, batch)
        with operations.as_on_a_gpu(CPU):
            ours = operations.count_step(step, model, batch)
        return ours.total() - operations.count_step(operations.plain, model, batch).total()

    assert 0 <= added(3) - added(2) <= allowed


def test_a_users_own_sdpa_function_gets_the_real_layer_and_other_calls_stay_stock(monkeypatch, batch):
    model, layers = tiny_model("mixtral", **GROUPED), set()
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", {})
    stock, before = ALL_ATTENTION_FUNCTIONS["sdpa"], model(input_ids=batch.input_ids).logits
    assert_equals_dense(model, model, batch, "shared")
    assert torch.equal(model(input_ids=batch.input_ids).logits, before)

    def own(layer, *args, **kwargs):
        layers.add(layer)
        return stock(layer, *args, **kwargs)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = own
    assert_equals_dense(model, model, batch, "shared")
    assert layers == {layer.self_attn for layer in model.model.layers}


@pytest.fixture
def flash_attention(monkeypatch):
    return stand_in_for_flash_attention(monkeypatch)


def stand_in_for_flash_attention(monkeypatch):
    """Puts stand-ins for the flash_attn package under transformers' own FlashAttention path."""

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None,
    ):  # fmt: skip
        assert causal
        return flash_varlen(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, window_size, softcap, s_aux
        )

    def flash_attn_func(q, k, v, **options):
        bounds, flat = torch.arange(len(q) + 1).int() * q.shape[1], (each.flatten(0, 1) for each in (q, k, v))
        return flash_attn_varlen_func(*flat, bounds, bounds, q.shape[1], q.shape[1], **options).view_as(q)

    utils = modeling_flash_attention_utils
    monkeypatch.setattr(utils, "_lazy_imports", lambda *_, **__: (flash_attn_func, flash_attn_varlen_func, *[None] * 3))
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", {})

    def switch(model, name="flash_attention_2"):
        model.config._attn_implementation_internal = name  # the setter would look for the package
        return model

    return switch


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    ("name", "window", "reentrant"),
    [("flash_attention_2", None, None), ("flash_attention_2", 4, False), ("flash_attention_3", None, True)],
)
def test_a_flash_attention_model_shares_prefixes(flash_attention, batch, name, window, reentrant):
    reference, model = (tiny_model("mixtral", sliding_window=window, **GROUPED).train() for _ in range(2))
    flash_attention(model, name)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equals_dense(model, reference, batch, "shared")
    assert tokens_computed(model, batch) == tokens_computed(reference, batch)
    torch.testing.assert_close(
        replay.score(model, batch, layout="packed").logprobs, replay.score(model, batch).logprobs
    )
    torch.testing.assert_close(*(each(input_ids=batch.input_ids).logits for each in (model, reference)), **CLOSE)


def test_a_flash_attention_model_keeps_its_softcap(flash_attention, batch):
    reference, model = (tiny_model("gemma2", attn_logit_softcapping=0.1, sliding_window=4) for _ in range(2))
    reference.set_attn_implementation("eager")
    batch = replay.collate(replace(each, routed_experts=None) for each in batch.experiences)
    assert_equals_dense(flash_attention(model), reference, batch, "shared")


def test_a_kernel_that_is_registered_anew_during_a_pass_still_gets_the_segments(flash_attention, batch):
    model, stock = flash_attention(tiny_model("mixtral")), AttentionInterface()["flash_attention_2"]
    model.model.layers[0].register_forward_hook(lambda *_: AttentionInterface.register("flash_attention_2", stock))
    assert_equals_dense(model, tiny_model("mixtral"), batch, "shared")


def test_a_flash_attention_model_that_drops_the_segments_is_packed(flash_attention, batch):
    def drop(_, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if name != "replay_segments"}

    model = flash_attention(tiny_model("mixtral"))
    model.model.register_forward_pre_hook(drop, with_kwargs=True)
    assert_equals_dense(model, tiny_model("mixtral"), batch, "packed")


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, activation=None):
    """x is [batch, channels, length]. Taps do not reach across a change of `seq_idx`."""
    if seq_idx is None:
        seq_idx = torch.zeros(len(x), x.shape[2], dtype=torch.int32)
    else:
        assert x.stride(1) == 1 and x.shape[1] % 8 == 0, "seq_idx needs the channel-last layout"
    assert seq_idx.dtype == torch.int32 and seq_idx.shape == (len(x), x.shape[2]) and bias is None
    output = 0
    for back, tap in enumerate(weight.flip(1).T):
        is_same = F.pad(seq_idx, (back, 0), value=-1)[:, : x.shape[2]] == seq_idx
        output = output + tap[:, None] * F.pad(x, (back, 0))[..., : x.shape[2]] * is_same[:, None]
    return F.silu(output) if activation else output


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **_):
    """[batch, length, heads, dim]. With `cu_seqlens` the batch is one row, and the state restarts at each bound."""
    assert use_qk_l2norm_in_kernel and (cu_seqlens is None or (len(q), cu_seqlens[-1]) == (1, q.shape[1]))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q.float(), k.float()))
    q, k = (each.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for each in (q * q.shape[3] ** -0.5, k))
    outputs = []
    for step in range(q.shape[1]):
        if step == 0 or (cu_seqlens is not None and step in cu_seqlens):
            state = q.new_zeros(len(q), *k.shape[2:], v.shape[3])
        state = state * g[:, step, :, None, None].exp()
        error = beta[:, step, :, None] * (v[:, step] - torch.einsum("bhkv,bhk->bhv", state, k[:, step]))
        state = state + k[:, step, ..., None] * error[..., None, :]
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, step]))
    return torch.stack(outputs, dim=1).to(v.dtype), None


def install(monkeypatch, model, packages):
    """Let transformers' own look-up find these packages, as it would on import."""
    modeling = import_module(type(model).__module__)
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    for package, kernel, name in [
        ("causal_conv1d", causal_conv1d_fn, "causal_conv1d_fn"),
        ("fla", chunk_gated_delta_rule, "torch_chunk_gated_delta_rule"),
    ]:
        if package in packages:
            module = ModuleType(package)
            vars(module).update({kernel.__name__: kernel, "ops": module, "gated_delta_rule": module})
            monkeypatch.setitem(sys.modules, package, module)
            decorate = hub_kernels.use_kernel_func_from_hub_with_fallback(kernel.__name__, package)
            monkeypatch.setattr(modeling, name, decorate(lambda: None))


@pytest.mark.parametrize(
    ("family", "flash"), [("qwen3_next", False), ("qwen3_next", True), ("qwen3_5_moe_text", False)]
)
def test_linear_attention_packs_with_its_kernels(monkeypatch, flash_attention, family, flash):
    reference, model = tiny_model(family), tiny_model(family)
    batch = replay.collate(sample_experiences(reference, group_size=2, lengths=(1, 3)))
    expected = dense_logprobs(reference, batch)
    expected_gradients = gradients(reference, expected)
    install(monkeypatch, flash_attention(model) if flash else model, ["causal_conv1d", "fla"])
    scores = replay.score(model, batch)
    assert scores.layout == "packed" and not pads(model, "auto")
    torch.testing.assert_close(scores.logprobs, expected.float(), **CLOSE)
    torch.testing.assert_close(gradients(model, scores.logprobs), expected_gradients, atol=2e-4, rtol=1e-3)
    with pytest.raises(replay.ReplayError, match="without linear attention"):
        replay.score(model, batch, layout="shared")


@pytest.mark.parametrize("packages", [[], ["fla"], ["causal_conv1d"]])
def test_linear_attention_is_padded_unless_both_kernels_are_there(monkeypatch, packages):
    model = tiny_model("qwen3_next")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(10.0)  # on the probe's tokens, a state that leaked would have decayed
    batch = replay.collate(sample_experiences(model, group_size=1, lengths=(1, 2)))
    install(monkeypatch, model, packages)
    with pytest.warns(replay.ReplayWarning, match="flash-linear-attention and causal-conv1d"):
        scores = replay.score(model, batch)
    assert scores.layout == "padded" and pads(model, "auto")
    torch.testing.assert_close(scores.logprobs, batch.sampler_logprobs, **CLOSE)
