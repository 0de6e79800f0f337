"""Time and memory of `collate` and `score` from 4k to 40k tokens. Linear means ten times as much."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import replay
from benchmarks.timing import MEGABYTE, Row, duration, peak_memory, side_by_side, sized

VOCABULARY, LAYERS, EXPERTS, TOP_K = 32_000, 2, 8, 2
PROMPT, SUPPORT_SIZE = 200, 16
COMPLETIONS = (100, 200, 300, 500, 100, 200, 400, 600)  # with the prompts, 4,000 tokens to a group
# Caches favour the small size, so a linear cost can come out somewhat above 10x. A quadratic one is near 100x.
MOST_GROWTH = 13


def groups(count: int) -> list[replay.Experience]:
    experiences = []
    for _ in range(count):
        prompt, prompt_routes = torch.randint(VOCABULARY, (PROMPT,)), _routes(PROMPT)
        for length in sized(COMPLETIONS, (3, 5)):
            members = torch.randint(VOCABULARY - SUPPORT_SIZE, (length, 1)) + torch.arange(SUPPORT_SIZE)
            experiences.append(
                replay.Experience(
                    tokens=torch.cat([prompt, members[:, 0]]),
                    prompt_length=PROMPT,
                    logprobs=-torch.rand(length),
                    routed_experts=torch.cat([prompt_routes, _routes(length - 1)]),
                    support=replay.Support(members.flatten(), [SUPPORT_SIZE] * length),
                    sampling=replay.Sampling(top_k=SUPPORT_SIZE),
                    logprob_kind="processed",
                )
            )
    return experiences


def _routes(length: int) -> torch.Tensor:
    return torch.rand(length, LAYERS, EXPERTS).topk(TOP_K).indices


def run(device: torch.device | str) -> list[Callable[[], Row]]:
    return [partial(collate, device), *(partial(score, device, layout) for layout in ("shared", "packed"))]


def collate(device: torch.device | str) -> Row:
    def work(experiences: list[replay.Experience]) -> None:
        batch = replay.collate(experiences).to(device)
        assert batch.routes is not None and batch.input_ids.shape == batch.attention_mask.shape

    return _growth("`collate`, with ids and routes", work, device)


def score(device: torch.device | str, layout: Any) -> Row:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=VOCABULARY,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
    )
    model = AutoModelForCausalLM.from_config(config).to(device)
    # The gradients of the two tables are a fixed cost that would flatter the growth.
    model.get_input_embeddings().requires_grad_(False)
    model.get_output_embeddings().requires_grad_(False)

    def work(experiences: list[replay.Experience]) -> None:
        replay.score(model, replay.collate(experiences), layout=layout).logprobs.sum().backward()

    return _growth(f"`score` and backward, {layout} layout", work, device)


def _growth(name: str, work: Callable[[list[replay.Experience]], None], device: torch.device | str) -> Row:
    torch.manual_seed(0)
    small, large = partial(work, groups(1)), partial(work, groups(10))
    times = side_by_side({"small": small, "large": large}, device, rounds=5)
    small_memory, large_memory = peak_memory(small, device), peak_memory(large, device)
    time_growth, memory_growth = times["large"] / times["small"], large_memory / small_memory
    measured = (
        f"{time_growth:.1f}x the time ({duration(times['large'])}), "
        f"{memory_growth:.1f}x the memory ({large_memory / MEGABYTE:.1f} MB)"
    )
    return Row(f"{name}, 40k tokens", "4k tokens", "linear", measured, max(time_growth, memory_growth) <= MOST_GROWTH)
