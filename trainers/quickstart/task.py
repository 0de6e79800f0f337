"""The task: reverse six digits. `314159=` is answered with `951413`."""

import random
from typing import Any

DIGITS = 6
VOCABULARY = [*"0123456789=+-*", "<end>", "<pad>"]
END, PAD = VOCABULARY.index("<end>"), VOCABULARY.index("<pad>")


def problems(count: int, seed: int) -> list[dict[str, str]]:
    """All different, so any two slices of the list share none."""
    numbers = (f"{number:0{DIGITS}d}" for number in random.Random(seed).sample(range(10**DIGITS), count))
    return [{"prompt": f"{number}=", "answer": number[::-1]} for number in numbers]


def exact(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward: 1 for the right digits and nothing else."""
    return [float(completion == expected) for completion, expected in zip(completions, answer, strict=True)]


def build_tokenizer() -> Any:
    """One token for each character."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({text: token for token, text in enumerate(VOCABULARY)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>")
