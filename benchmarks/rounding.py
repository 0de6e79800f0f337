"""What rounding the served weights does at a low learning rate.

    python -m benchmarks.rounding merged     how LoRA learns under each way of serving its merged weights
    python -m benchmarks.rounding sparse     the bytes that a sparse push sends, on two layers of Granite

`merged` learns to add 1 to each of four digits, from reward alone. Its model is written out here, with a leading axis
for the run, so that all arms and seeds take their thousands of steps together.
"""

import argparse
import math
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import replay
from benchmarks import granite
from benchmarks.timing import sized

STEPS, RATE, SEEDS, GROUPS, GROUP_SIZE = sized(1500, 2), 1e-4, 4, 2, 8
LENGTH, WIDTH, RANK, SCALE = 4, 32, 8, 4.0
ADAPTED = ("q", "k", "v", "o", "up", "down")
# Bits of mantissa. On the coarse grid, a step of this small model is about as small a part of a rounding step as a
# large model's is in bf16.
GRIDS = {"bf16": 7, "16 times coarser": 3}
ARMS = ("not merged", "nearest", "new draws", "fixed draws", "fixed draws, seen by the trainer")

Weights = dict[str, Tensor]


def logprobs(weights: Weights, tokens: Tensor, last: int) -> Tensor:
    """One transformer layer. `tokens` is [runs, B, T], and the result [runs, B, last, 10]."""

    def linear(x: Tensor, name: str) -> Tensor:
        return (x.flatten(1, 2) @ weights[name]).unflatten(1, x.shape[1:3])

    length = tokens.shape[-1]
    x = linear(F.one_hot(tokens, 11).float(), "embed") + weights["place"][:, None, :length]
    normed, causal = F.rms_norm(x, [WIDTH]), torch.ones(length, length, dtype=torch.bool).tril()[-last:]
    scores = linear(normed[:, :, -last:], "q") @ linear(normed, "k").mT / math.sqrt(WIDTH)
    x = x[:, :, -last:] + linear(scores.masked_fill(~causal, -math.inf).softmax(-1) @ linear(normed, "v"), "o")
    x = x + linear(linear(F.rms_norm(x, [WIDTH]), "up").relu(), "down")
    return linear(F.rms_norm(x, [WIDTH]), "head").log_softmax(-1)


def rounded(values: Tensor, bits: Tensor, draws: Tensor | float = 0.5) -> Tensor:
    """Up where the remainder, as a share of the rounding step, is above `draws`."""
    step = (values.abs().clamp(min=1e-20).log2().floor() - bits).exp2()
    return (values / step - draws).ceil() * step


def warmed_up() -> Weights:
    """A model for each seed, which copies the digits with much doubt."""
    shapes = dict.fromkeys(ADAPTED, (WIDTH, WIDTH)) | {"embed": (11, WIDTH), "place": (8, WIDTH), "head": (WIDTH, 10)}
    weights = {name: (0.1 * torch.randn(SEEDS, *shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.Adam(weights.values(), lr=3e-3)
    for _ in range(sized(300, 2)):
        tokens = torch.randint(10, (SEEDS, 64, 2 * LENGTH)).index_fill(2, torch.tensor(LENGTH), 10)
        odds = 0.3 * F.one_hot(tokens[..., :LENGTH], 10) + 0.07
        (-odds * logprobs(weights, tokens, LENGTH)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in weights.items()}


@torch.no_grad()
def play(weights: Weights, groups: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their logprobs and rewards. The runs of one seed get the same prompts and the same random numbers."""
    arms = len(weights["q"]) // SEEDS
    digits = torch.randint(10, (SEEDS, groups, LENGTH)).repeat_interleave(size, 1).repeat(arms, 1, 1)
    tokens, drawn = F.pad(digits, (0, 1), value=10), []
    for _ in range(LENGTH):
        odds = logprobs(weights, tokens, 1)[:, :, 0]
        token = (odds.exp().cumsum(-1)[..., :-1] < torch.rand(SEEDS, groups * size, 1).repeat(arms, 1, 1)).sum(-1, True)
        tokens = torch.cat([tokens, token], -1)
        drawn.append(odds.gather(-1, token))
    return tokens, torch.cat(drawn, -1), (tokens[..., -LENGTH:] == (digits + 1) % 10).float().mean(-1)


def merged() -> None:
    torch.manual_seed(0)
    cases = list(product(GRIDS, ARMS))

    def by_run(values: list[Any]) -> Tensor:
        return torch.tensor(values).repeat_interleave(SEEDS)[:, None, None]

    bits, arm = by_run([GRIDS[grid] for grid, _ in cases]), by_run([ARMS.index(name) for _, name in cases])
    base = {name: rounded(weight.repeat(len(cases), 1, 1), bits) for name, weight in warmed_up().items()}
    start = torch.stack([base[name] for name in ADAPTED])
    down = ((2 * torch.rand(len(ADAPTED), SEEDS, WIDTH, RANK) - 1) / math.sqrt(WIDTH)).repeat(1, len(cases), 1, 1)
    up, fixed = torch.zeros_like(down.mT).contiguous(), torch.rand_like(start)
    optimizer = torch.optim.Adam([down.requires_grad_(), up.requires_grad_()], lr=RATE)
    k3, rewards_so_far = torch.zeros(len(arm)), torch.zeros(len(arm))

    def model(adapted: Tensor) -> Weights:
        return base | dict(zip(ADAPTED, adapted, strict=True))

    for _ in range(STEPS):
        own = start + SCALE * down @ up
        with torch.no_grad():
            draws = torch.where(arm == 1, 0.5, torch.where(arm == 2, torch.rand_like(start[:, :1]), fixed))
            served = torch.where(arm == 0, own, rounded(own, bits, draws))
        tokens, sampled, rewards = play(model(served), GROUPS, GROUP_SIZE)
        seen = model(own + (served - own).detach() * (arm == 4))
        scored = logprobs(seen, tokens[..., :-1], LENGTH).gather(-1, tokens[..., -LENGTH:, None])[..., 0]
        groups = rewards.view(-1, GROUP_SIZE)
        advantages = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten()
        mask = torch.ones(len(advantages), LENGTH, dtype=torch.bool)
        replay.policy_loss(scored.flatten(0, 1), sampled.flatten(0, 1), advantages, mask).loss.mul(len(arm)).backward()
        optimizer.step()
        optimizer.zero_grad()
        ratios = scored.detach() - sampled
        k3 += (ratios.expm1() - ratios).mean((1, 2)) / STEPS
        rewards_so_far += rewards.mean(1) / STEPS

    final = play(model(start + SCALE * down @ up), 512, 1)[2].mean(1)
    moved = (((own - start) / start).abs() * 2**bits).movedim(1, 0).flatten(1).nanmedian(1).values / STEPS
    print("| Grid | Served weights | Final reward | By seed | Mean reward | k3 | Rounding steps a step |")
    print("|---" * 7 + "|")
    columns = (values.detach().view(-1, SEEDS) for values in (final, rewards_so_far, k3, moved))
    for (grid, name), ends, means, noise, moves in zip(cases, *columns, strict=True):
        figures = f"{ends.mean():.2f} | {', '.join(f'{each:.2f}' for each in ends)} | {means.mean():.2f}"
        print(f"| {grid} | {name} | {figures} | {noise.mean():.0e} | {moves.mean():.4f} |")


def sparse() -> None:
    """AdamW at 1e-6 on the shipped rollouts, a new group each step, from Granite's own weights."""
    from transformers import AutoModelForCausalLM

    from replay.models.export import Export
    from replay.samplers.transports.vllm_nccl import Changes
    from replay.samplers.weights import served_weights

    model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=torch.float32, num_hidden_layers=2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    samples, export, changes = granite.experiences(2), Export(model, torch.bfloat16), Changes()
    groups = [samples[start : start + granite.GROUP_SIZE] for start in range(0, len(samples), granite.GROUP_SIZE)]
    weights = list(enumerate(served_weights(model, export)))
    changes.patches(weights, everything=True)
    entries, dense = (sum(map(size, (weight for _, (_, weight) in weights))) for size in (torch.numel, _bytes))
    print("| Step | Entries changed | Bytes, of a whole push's |\n|---|---|---|")
    for step, group in enumerate((group for group in groups if len({each.reward for each in group}) > 1), 1):
        batch = replay.collate(group)
        advantages = replay.group_advantages(batch.rewards, batch.groups)
        (replay.score(model, batch).logprobs * -advantages[:, None])[batch.mask].mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        patches = changes.patches(list(enumerate(served_weights(model, export))), everything=False)
        changed, sent = sum(len(each.indices) for each in patches), sum(map(_bytes, patches))
        print(f"| {step} | {changed / entries:.2%} | {sent / dense:.2%} |", flush=True)


def _bytes(each: Any) -> int:
    return each.nbytes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("merged", "sparse"))
    {"merged": merged, "sparse": sparse}[parser.parse_args().part]()
