"""Tiny models and data on disk, and training runs in this process."""

import json
from dataclasses import replace
from unittest import mock

import torch
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import replay
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences
from trainers import load_config, train

END = 2
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
# One plain step, so that the change in the weights is the gradient.
ONE_SGD_STEP = ("steps=1", "optimizer.name=sgd", "optimizer.lr=1", "optimizer.max_grad_norm=null")
# With a tiny epsilon, Adam blows the rounding error of a gradient near 0 up into a whole step.
STEADY_ADAM = "optimizer.eps=1e-3"


def ascii_tokenizer():
    """A character's id is its code, and 2 ends a turn."""
    vocabulary = {chr(code): code for code in range(3, 128)} | {"<pad>": 0, "<start>": 1, "<end>": END}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Workshop:
    """A saved model, eight rollouts of it in three groups, and prompts. The last group's rewards are equal."""

    def __init__(self, folder, family="qwen3_moe", **overrides):
        self.folder = folder
        self.model = tiny_model(family, num_hidden_layers=2, **overrides)
        self.model.save_pretrained(folder / "model")
        ascii_tokenizer().save_pretrained(folder / "model")
        sampled = sample_experiences(self.model, prompts=3, group_size=3)[:8]
        rewards = [1.0, 0.0, 0.0, 0.0, 1.0, 0.5, 1.0, 1.0]
        self.experiences = [
            replace(experience, reward=reward, group=index // 3)
            for index, (experience, reward) in enumerate(zip(sampled, rewards, strict=True))
        ]
        replay.save(self.experiences, folder / "rollouts.parquet")
        write_lines(folder / "prompts.jsonl", [{"prompt": "ask " + "?" * n, "answer": str(n)} for n in range(1, 8)])

    @property
    def recorded(self):
        return (*self._common, f"data.rollouts={self.folder / 'rollouts.parquet'}", "rollout.groups=3")

    @property
    def online(self):
        return (
            *self._common,
            f"data.prompts={self.folder / 'prompts.jsonl'}",
            "reward.functions=[tests.trainers.runs:mean_id]",
            "rollout={groups: 3, group_size: 3, max_new_tokens: 4, top_k: 8}",
            "sampler.embedded.precision=fp32",
            "check.samples=0",
        )

    @property
    def _common(self):
        return f"model.name={self.folder / 'model'}", "model.dtype=float32", "wandb.mode=disabled", "optimizer.lr=1e-3"

    def with_rollouts(self, path, experiences):
        replay.save(experiences, path)
        return (*self.recorded, f"data.rollouts={path}")


def mean_id(completion_ids, **_):
    return [sum(ids) / len(ids) / 128 for ids in completion_ids]


def run(folder, *overrides):
    """Train into `folder`, without the report, which takes longer than these runs do."""
    with mock.patch("trainers.run.tracking.write_report"):
        return train(load_config(None, [*overrides, f"output_dir={folder}"]))


def weights(folder):
    files = sorted((folder / "model").glob("*.safetensors"))
    assert files
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(row):
    return {key: value for key, value in row.items() if not key.startswith("time/")}


def assert_same_weights(folder, other, atol=0.0):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=atol)


def distance(folder, other):
    theirs = weights(other)
    return max(float((tensor - theirs[name]).abs().max()) for name, tensor in weights(folder).items())
