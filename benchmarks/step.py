"""A LoRA training step of Granite on its real rollouts, with all replay against none."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import replay
from benchmarks.granite import MODEL, experiences
from benchmarks.timing import Row, duration, side_by_side, timed
from replay.precision import has_native_bf16
from replay.rollouts import Batch

MICRO_BATCH_SIZES = {"cpu": (2, 4, 8), "cuda": (8, 16, 32, 64)}
REPLAY_MICRO_BATCH = {"cpu": 16, "cuda": 64}


def run(device: torch.device | str) -> list[Row]:
    kind = torch.device(device).type
    dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).to(device)
    model = get_peft_model(stock, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])).train()
    batch = replay.collate(experiences()).to(device)
    advantages = replay.group_advantages(_rewards(batch), batch.groups)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.0)
    replay.score(model, batch[:1])  # checks the model, once

    def step(logprobs_of: Callable[[nn.Module, Batch], Tensor], rows: list[int], size: int) -> Tensor:
        """Returns the gradient."""
        totals = replay.totals([batch.mask])
        for part in _chunks(rows, size):
            micro = batch[part]
            logprobs = logprobs_of(model, micro)
            replay.policy_loss(
                logprobs, micro.sampler_logprobs, advantages[part], micro.mask, totals=totals
            ).loss.backward()
        gradient = torch.cat([each.grad.flatten() for each in optimizer.param_groups[0]["params"]])
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    def seconds(*arguments: Any) -> tuple[float, Tensor]:
        if kind == "cuda":
            step(*arguments)
        return timed(lambda: step(*arguments), device)

    everything, contributing = list(range(len(batch))), advantages.nonzero().flatten().tolist()
    trials = {size: seconds(_plain, everything, size)[0] for size in MICRO_BATCH_SIZES[kind]}
    best = min(trials, key=trials.__getitem__)
    plain = trials[best]
    whole, expected = seconds(_replayed, everything, REPLAY_MICRO_BATCH[kind])
    lean, gradient = seconds(_replayed, contributing, REPLAY_MICRO_BATCH[kind])
    assert (gradient - expected).norm() <= (1e-3 if dtype == torch.float32 else 0.1) * expected.norm()

    baseline = f"padded, full vocabulary, no replay, micro-batches of {best}"
    work = f"Granite step, all replay on, {str(dtype).removeprefix('torch.')}"
    return [
        _forcing_row(model, batch[:2], device),
        Row.speedup(f"{work}, the {len(contributing)} sequences with an advantage", baseline, lean, plain, target=3),
        Row.speedup(f"the same with all {len(batch)} sequences", "the same", whole, plain),
    ]


def _rewards(batch: Batch) -> Tensor:
    """The step's time depends only on which groups have mixed rewards: 1 if the last number is the answer."""
    tokenizer, rewards = AutoTokenizer.from_pretrained(MODEL), []
    for each in batch.experiences:
        text = tokenizer.decode(each.tokens[each.prompt_length :], clean_up_tokenization_spaces=False)
        numbers = re.findall(r"\d+", text.replace(",", ""))
        rewards.append(float(numbers[-1:] == [each.info["answer"]]))
    return torch.tensor(rewards, device=batch.device)


def _chunks(rows: list[int], size: int) -> Iterator[list[int]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _replayed(model: nn.Module, batch: Batch) -> Tensor:
    return replay.score(model, batch).logprobs


def _plain(model: nn.Module, batch: Batch) -> Tensor:
    """What a trainer without replay does. It too leaves out the logits that come before every completion."""
    starts = torch.tensor([each.prompt_length for each in batch.experiences], device=batch.device)
    first = min(each.prompt_length for each in batch.experiences)
    logits = model(
        input_ids=batch.input_ids[:, :-1],
        attention_mask=batch.attention_mask[:, :-1],
        logits_to_keep=batch.input_ids.shape[1] - first,
        use_cache=False,
    ).logits
    logprobs = logits.float().log_softmax(-1).gather(2, batch.input_ids[:, first:, None]).squeeze(2)
    columns = starts[:, None] - first + torch.arange(batch.mask.shape[1], device=batch.device)
    return logprobs.gather(1, columns.clamp(max=logprobs.shape[1] - 1))


def _forcing_row(model: nn.Module, batch: Batch, device: torch.device | str) -> Row:
    def stock() -> None:
        model(input_ids=batch.input_ids, logits_to_keep=1, use_cache=False).logits.sum().backward()

    with replay.record_routes(model) as recorded:
        stock()
    routes = recorded.routes.cpu()  # its own, so that the experts do the same work on both sides

    def forced() -> None:
        with replay.force_routes(model, routes):
            stock()

    times = side_by_side({"stock": stock, "forced": forced}, device, rounds=11, warmups=0)
    extra = times["forced"] / times["stock"] - 1
    measured = f"{extra:+.1%} ({duration(times['forced'])} against {duration(times['stock'])})"
    work = f"Forcing routes, Granite forward and backward, {batch.input_ids.numel()} tokens"
    return Row(work, "the stock model", "under 2% more", measured, extra < 0.02)
