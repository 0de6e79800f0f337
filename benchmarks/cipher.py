"""The ablation's task: translate four digits by a secret substitution, which only the reward reveals.

The model is warmed up to copy the digits, with much doubt. That teaches it where to look and keeps it exploring, but
no digit maps to itself, so it starts below chance and none of its habits is the answer.
"""

import json
import random
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from trainers.quickstart import small_moe
from trainers.quickstart.task import VOCABULARY, build_tokenizer

LENGTH = 4
_HELD_OUT, _TRAINING = 256, 1024
_WARM_UP_STEPS, _WARM_UP_BATCH = 200, 64
_COPY_SHARE = 0.3


def right_digits(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward: the share of positions that are right."""
    return [sum(map(str.__eq__, given, wanted)) / LENGTH for given, wanted in zip(completions, answer, strict=True)]


def write_task(folder: Path, seed: int) -> None:
    """Write `train.jsonl`, `test.jsonl` and `model`. The seed decides the cipher too."""
    generator = random.Random(seed)
    cycle = "".join(generator.sample("0123456789", 10))
    cipher = str.maketrans(cycle, cycle[1:] + cycle[0])
    numbers = [f"{number:0{LENGTH}d}" for number in generator.sample(range(10**LENGTH), _HELD_OUT + _TRAINING)]
    lines = [json.dumps({"prompt": f"{number}=", "answer": number.translate(cipher)}) + "\n" for number in numbers]
    torch.manual_seed(seed)
    _warmed_up(small_moe()).save_pretrained(folder / "model")
    build_tokenizer().save_pretrained(folder / "model")
    (folder / "train.jsonl").write_text("".join(lines[_HELD_OUT:]))
    (folder / "test.jsonl").write_text("".join(lines[:_HELD_OUT]))


def _warmed_up(model: Any) -> Any:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    equals = torch.full((_WARM_UP_BATCH, 1), VOCABULARY.index("="))
    for _ in range(_WARM_UP_STEPS):
        digits = torch.randint(10, (_WARM_UP_BATCH, LENGTH))
        odds = (_COPY_SHARE * F.one_hot(digits, 10) + (1 - _COPY_SHARE) / 10).flatten(0, 1)
        reply = torch.multinomial(odds, 1).view_as(digits)
        logits = model(torch.cat([digits, equals, reply[:, :-1]], dim=1), use_cache=False).logits[:, LENGTH:]
        F.cross_entropy(logits.flatten(0, 1), F.pad(odds, (0, len(VOCABULARY) - 10))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
