"""The quick start: a small MoE and its prompts, made on the spot and written to disk like any other run's."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from replay.samplers import derive_seed
from trainers.checkpoint import write_on_main_rank
from trainers.config.schema import Config
from trainers.quickstart.task import DIGITS, END, PAD, VOCABULARY, build_tokenizer, problems
from trainers.run.console import counting, say

__all__ = ["prepare"]

_WARM_UP_STEPS, _WARM_UP_BATCH = 250, 64
# The warm-up gets each digit wrong this often, which leaves reinforcement learning something to fix.
_WRONG_DIGITS = 0.2
_HELD_OUT, _TRAINING = 256, 4096


def prepare(config: Config, run_folder: Path, reuse: bool) -> Config:
    """A collective. `config`, pointed at the model and the prompts, which are built unless a resumed run has them."""
    folder = run_folder / "quickstart"
    if not reuse:
        write_on_main_rank(folder, lambda: _write(folder, config.seed))
    settings = config.model_dump()
    settings["model"]["name"] = str(folder / "model")
    settings["data"]["prompts"] = str(folder / "train.jsonl")
    settings["evaluation"]["prompts"] = str(folder / "test.jsonl")
    return Config.model_validate(settings)


def _write(folder: Path, seed: int) -> None:
    say(f"Quick start: a small MoE learns to reverse {DIGITS} digits, first from noisy examples and then from reward.")
    tokenizer = build_tokenizer()
    rows = problems(_HELD_OUT + _TRAINING + _WARM_UP_STEPS * _WARM_UP_BATCH, seed)
    torch.manual_seed(derive_seed(seed, "quick start"))
    model = small_moe()
    _warm_up(model, rows[_HELD_OUT + _TRAINING :])
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    for name, part in (("test", rows[:_HELD_OUT]), ("train", rows[_HELD_OUT : _HELD_OUT + _TRAINING])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


def small_moe(**changes: int) -> Any:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        max_position_embeddings=64,
        eos_token_id=END,
        pad_token_id=PAD,
    )
    config.update(changes)
    return Qwen3MoeForCausalLM(config)


def _warm_up(model: Any, rows: list[dict[str, str]]) -> None:
    tokens = torch.tensor([[*map(VOCABULARY.index, row["prompt"] + row["answer"]), END] for row in rows])
    answers = tokens[:, DIGITS + 1 : -1]
    answers.copy_(torch.where(torch.rand(answers.shape) < _WRONG_DIGITS, torch.randint_like(answers, 10), answers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=_WARM_UP_STEPS)
    batches = tokens.split(_WARM_UP_BATCH)
    with counting("Warming up", 0, len(batches)) as steps:
        for step in steps:
            logits = model(batches[step][:, :-1], use_cache=False).logits[:, DIGITS:]
            F.cross_entropy(logits.flatten(0, 1), batches[step][:, DIGITS + 1 :].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
