"""Count the operations of a training step, with all replay against none. On a GPU each costs a kernel launch."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GraniteMoeConfig

import replay
from benchmarks.timing import Row, sized
from replay.models.internals import TorchDispatchMode
from replay.rollouts import Batch, Support
from replay.scoring import attention

LAYERS, EXPERTS, TOP_K, VOCABULARY = 24, 32, 8, 4096
SEQUENCES, PROMPT, COMPLETION = 8, 16, 24
TARGET = 0.05

aten = torch.ops.aten
_WITHOUT_A_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)


class OperationCounter(TorchDispatchMode):
    """Counts by name the operators that compute on `device`: not views, and not allocations."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.kind = torch.device(device).type
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = (*args, *(result if isinstance(result, tuple | list) else [result]))
        on_device = any(isinstance(each, Tensor) and each.device.type == self.kind for each in tensors)
        if on_device and not func.is_view and func.overloadpacket not in _WITHOUT_A_KERNEL:
            self.counts[str(func)] += 1
        return result


def run(device: torch.device | str) -> Iterator[Row]:
    layers = sized(LAYERS, 2)
    model, batch = narrow_granite(layers).to(device), rollouts(layers).to(device)
    layouts = {"padded": "the same layout", "packed": "packed", "shared": "shared prompt"}
    replayed(model, batch, "shared")  # the model's one check of its attention needs the real one
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        stock = count_step(plain, model, batch).total()
        for layout, setting in layouts.items():
            with as_on_a_gpu(batch.device):
                ours = count_step(partial(replayed, layout=layout), model, batch).total()
            work = f"Operations of a replayed step, Granite's shape, {setting}" + ", checkpointed" * checkpointing
            measured = f"{ours / stock - 1:+.1%} ({ours:,} against {stock:,})"
            yield Row(work, "the stock model", f"under {TARGET:.0%} more", measured, ours <= (1 + TARGET) * stock)


def as_on_a_gpu(device: torch.device) -> ExitStack:
    """Send a CPU down the GPU's paths. Flash and each Triton kernel count as one operation, and compute nothing."""

    class Kernel:
        def __getitem__(self, grid: Any) -> Callable[..., Tensor]:
            return lambda *_, **__: torch.zeros(1)

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            ctx.save_for_backward(key, value)
            return query.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            return grad.clone(), *ctx.saved_tensors

    from replay.logprobs import kernels

    stack = ExitStack()
    if device.type == "cpu":
        stack.enter_context(patch("torch.nn.attention.varlen.varlen_attn", lambda *args, **_: Flash.apply(*args[:3])))
        stack.enter_context(patch.multiple(attention, _FLASH_DEVICES=("cpu",), _flash_works=lambda *_: True))
        stack.enter_context(patch("replay.logprobs.compute.kernels_usable", lambda *_: True))
        stack.enter_context(patch.multiple(kernels, **{name: Kernel() for name in vars(kernels) if "_kernel" in name}))
    return stack


def count_step(logprobs_of: Callable[[nn.Module, Batch], Tensor], model: nn.Module, batch: Batch) -> Counter[str]:
    """Forward, `policy_loss` and backward, after a first step that takes the checks that a model gets once.

    A CPU cannot tell the host's work from the device's. There the count starts when the model is called, so it leaves
    out the uploads and includes the host's later bookkeeping.
    """
    advantages = torch.linspace(-1, 1, len(batch), device=batch.device)
    counter = OperationCounter(batch.device)

    def forget_preparation(*_: Any) -> None:
        if batch.device.type == "cpu":
            counter.counts.clear()

    for _ in range(2):
        model.zero_grad()
        counter.counts.clear()
        with counter, model.register_forward_pre_hook(forget_preparation):
            logprobs = logprobs_of(model, batch)
            replay.policy_loss(logprobs, batch.sampler_logprobs, advantages, batch.mask).loss.backward()
    return counter.counts


def replayed(model: nn.Module, batch: Batch, layout: Any) -> Tensor:
    return replay.score(model, batch, layout=layout).logprobs


def plain(model: nn.Module, batch: Batch) -> Tensor:
    logits = model(input_ids=batch.input_ids[:, :-1], logits_to_keep=COMPLETION, use_cache=False).logits
    return logits.float().log_softmax(dim=-1).gather(2, batch.input_ids[:, PROMPT:, None]).squeeze(2)


def narrow_granite(layers: int) -> Any:
    """Granite's layers, experts and top-k. The count does not depend on the widths, so those are tiny."""
    config = GraniteMoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=16,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        logits_scaling=6.0,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def rollouts(layers: int) -> Batch:
    """Completions of one prompt, with random routes and supports."""
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (SEQUENCES, PROMPT + COMPLETION))
    routes = torch.rand(SEQUENCES, PROMPT + COMPLETION - 1, layers, EXPERTS).topk(TOP_K).indices
    tokens[:, :PROMPT], routes[:, :PROMPT] = tokens[0, :PROMPT].clone(), routes[0, :PROMPT].clone()
    supports = (tokens[:, PROMPT:, None] + torch.arange(8)) % VOCABULARY
    return replay.collate(
        [
            replay.Experience(
                tokens=tokens[row],
                prompt_length=PROMPT,
                logprobs=torch.full((COMPLETION,), -2.0),
                routed_experts=routes[row],
                support=Support.from_rows(supports[row].tolist()),
                sampling=replay.Sampling(top_k=8),
                logprob_kind="processed",
            )
            for row in range(SEQUENCES)
        ]
    )
