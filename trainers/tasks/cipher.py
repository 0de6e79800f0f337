"""A task for studying mismatch, with a small MoE for it: `python -m trainers.tasks.cipher FOLDER`.

Three digits from 0 to 3 are to be translated by a secret substitution, which only the reward reveals. The model is
warmed up to copy them, with much doubt. That teaches it where to look and keeps it exploring, but no digit maps to
itself, so it starts below chance and none of its habits is the answer.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from trainers.tasks import folder_to_prepare

DIGITS, LENGTH = "0123", 3
_WARM_UP_STEPS, _WARM_UP_BATCH = 150, 32
_COPY_SHARE = 0.3


def right_digits(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward: the share of positions that are right."""
    return [sum(map(str.__eq__, given, wanted)) / LENGTH for given, wanted in zip(completions, answer, strict=True)]


def prepare(folder: Path, seed: int = 0) -> None:
    """Write `model`, and every prompt to `prompts.jsonl`. The seed decides the cipher too."""
    from trainers.quickstart.task import build_tokenizer

    cycle = "".join(random.Random(seed).sample(DIGITS, len(DIGITS)))
    cipher = str.maketrans(cycle, cycle[1:] + cycle[0])
    _warmed_up(seed).save_pretrained(folder / "model")
    build_tokenizer().save_pretrained(folder / "model")
    numbers = map("".join, itertools.product(DIGITS, repeat=LENGTH))
    rows = ({"prompt": f"{number}=", "answer": number.translate(cipher)} for number in numbers)
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _warmed_up(seed: int) -> Any:
    import torch
    import torch.nn.functional as F

    from trainers.quickstart import small_moe
    from trainers.quickstart.task import VOCABULARY

    torch.manual_seed(seed)
    model, base = small_moe(), len(DIGITS)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    equals = torch.full((_WARM_UP_BATCH, 1), VOCABULARY.index("="))
    for _ in range(_WARM_UP_STEPS):
        digits = torch.randint(base, (_WARM_UP_BATCH, LENGTH))
        odds = (_COPY_SHARE * F.one_hot(digits, base) + (1 - _COPY_SHARE) / base).flatten(0, 1)
        reply = torch.multinomial(odds, 1).view_as(digits)
        logits = model(torch.cat([digits, equals, reply[:, :-1]], dim=1), use_cache=False).logits[:, LENGTH:]
        F.cross_entropy(logits.flatten(0, 1), F.pad(odds, (0, len(VOCABULARY) - base))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


if __name__ == "__main__":
    prepare(folder_to_prepare("cipher"))
