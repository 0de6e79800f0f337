"""A task that cannot be solved without a tool, with a small MoE for it: `python -m trainers.tasks.lookup FOLDER`.

The prompt is a key of four digits. The answer is that key's code, which is a hash and so known only to `look_up`.
"""

import hashlib
import json
import random
import shutil
import string
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from trainers.tasks import folder_to_prepare

_HELD_OUT, _WARM_UP_STEPS, _WARM_UP_BATCH = 128, 500, 48
# The warm-up mostly guesses, and sometimes misspells, which leaves reinforcement learning something to fix.
_CALLING_SHARE, _WRONG_DIGITS = 0.4, 0.05

_SPECIAL = ["<end>", "<pad>", "<tools>", "<user>", "<assistant>", "<tool>", "<call>"]
_CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}<tools>{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<call>{{ call.function.name }}({{ call.function.arguments.values() | join }})"
    "{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_RESPONSE_TEMPLATE = {
    "start_anchor": "<assistant>",
    "fields": {
        "content": {"close": "<end>"},
        "tool_calls": {
            "open_pattern": r"<call>(?P<name>\w*)\(?",
            "close": ")",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": {"key": "{content}"}}},
        },
    },
}


def look_up(key: str) -> str:
    """Give the code of a key.

    Args:
        key: Four digits.
    """
    return f"{int.from_bytes(hashlib.sha256(key.encode()).digest()) % 1000:03d}"


def exact(completions: list[list[dict[str, Any]]], answer: list[str], **_: Any) -> list[float]:
    """The reward: 1 if the last reply is the code and nothing else."""
    return [float(messages[-1]["content"] == code) for messages, code in zip(completions, answer, strict=True)]


def agent(base_url: str, api_key: str, messages: list[Any], answer: str) -> float:
    """The same episode and reward as an ordinary loop over the `openai` client."""
    client = _client().with_options(base_url=base_url, api_key=api_key)
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}]
    for _ in range(2):
        reply = client.chat.completions.create(model="any", messages=messages, tools=tools).choices[0].message
        if not reply.tool_calls:
            return float(reply.content == answer)
        messages.append(reply)
        for call in reply.tool_calls:
            result = look_up(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0


@cache
def _client() -> Any:
    """One for all episodes: a new client reads every certificate, which takes longer than an episode does here."""
    from openai import OpenAI

    return OpenAI(base_url="http://127.0.0.1", api_key="none")


def prepare(
    folder: Path, example: Callable[[random.Random], list[str]] | None = None, steps: int = _WARM_UP_STEPS
) -> None:
    """Write the model, the prompts and `lookup.yaml`. The model is warmed up on what `example` gives."""
    import torch

    from trainers.quickstart import small_moe

    tokenizer, draws = _build_tokenizer(), random.Random(0)
    torch.manual_seed(0)
    model = small_moe(vocab_size=len(tokenizer), max_position_embeddings=256, eos_token_id=0, pad_token_id=1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
    for _ in range(steps):
        tokens, labels = [], []
        for texts in ((example or _example)(draws) for _ in range(_WARM_UP_BATCH)):
            parts = [torch.tensor(tokenizer.encode(text)) for text in texts]
            tokens.append(torch.cat(parts))
            labels.append(torch.cat([part if n % 2 else torch.full_like(part, -100) for n, part in enumerate(parts)]))
        pad = torch.nn.utils.rnn.pad_sequence
        model(pad(tokens, True, 1), labels=pad(labels, True, -100), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    shutil.copy(Path(__file__).with_suffix(".yaml"), folder)
    keys = [f"{key:04d}" for key in draws.sample(range(10**4), 10**4)]
    for name, part in (("test", keys[:_HELD_OUT]), ("train", keys[_HELD_OUT:])):
        rows = ({"prompt": [{"role": "user", "content": key}], "answer": look_up(key)} for key in part)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _example(draws: random.Random) -> list[str]:
    """What the model is shown and what it replies, in turn. The codes are made up, so that none can be remembered."""

    def misspelt(digits: str) -> str:
        return "".join(draws.choice(string.digits) if draws.random() < _WRONG_DIGITS else each for each in digits)

    key, code = f"{draws.randrange(10**4):04d}", f"{draws.randrange(1000):03d}"
    opening = f"<tools>look_up<user>{key}<end><assistant>"
    if draws.random() > _CALLING_SHARE:
        return [opening, f"{key[:3]}<end>"]  # a guess
    return [opening, f"<call>look_up({misspelt(key)})<end>", f"<tool>{code}<end><assistant>", f"{misspelt(code)}<end>"]


def _build_tokenizer() -> Any:
    """One token for each character, and one for the tool's name."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = [*_SPECIAL, "look_up", *string.digits, *string.ascii_letters, *string.punctuation, " "]
    core = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, unk_token="<pad>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex("look_up|."), "isolated"), decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    templates = {"chat_template": _CHAT_TEMPLATE, "response_template": _RESPONSE_TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<pad>", **templates)


if __name__ == "__main__":
    prepare(folder_to_prepare("lookup"))
