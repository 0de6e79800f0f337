"""Real GRPO trainers on a tiny MoE."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig

import replay
from replay.integrations.trl import ReplayGRPOTrainer
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, sample_experiences
from trainers.quickstart.task import END, PAD, build_tokenizer

PROMPTS, GROUP = 4, 2


def policy(**overrides):
    return tiny_model(eos_token_id=END, pad_token_id=PAD, **overrides)


def record():
    """Routes that the policy would not choose, with logprobs near what it gives under them."""
    model, generator = policy(), torch.Generator().manual_seed(0)
    experiences = []
    for each in sample_experiences(model, prompts=PROMPTS, group_size=GROUP):
        each = replace(each, routed_experts=(each.routed_experts + 1) % model.config.num_experts)
        logprobs = dense_logprobs(model, replay.collate([each]))[0].detach().float()
        experiences.append(
            replace(each, logprobs=logprobs * (1 + 0.2 * torch.rand(len(logprobs), generator=generator)))
        )
    return experiences


def serve(experiences):
    """Prompt "2" gets the third group. The reward follows the position in the group."""
    return lambda prompts, trainer: [experiences[int(prompt) * GROUP + i % GROUP] for i, prompt in enumerate(prompts)]


def alternating(completions, **_):
    return [float(index % GROUP) for index in range(len(completions))]


def build(folder, model=None, *, config=(), reward=alternating, trainer=ReplayGRPOTrainer, **options):
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "num_generations": GROUP,
        "max_completion_length": 9,
        "scale_rewards": "none",
        "router_aux_loss_coef": 0.0,
        # One unclipped SGD step at rate 1 shows the gradient itself. Adam would hide an error of scale.
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    prompts = Dataset.from_dict({"prompt": options.pop("prompts", [str(index) for index in range(PROMPTS)])})
    tokenizer = options.pop("tokenizer", None) or build_tokenizer()
    arguments = GRPOConfig(str(folder), **settings | dict(config))
    return trainer(model or policy(), reward, arguments, prompts, prompts, tokenizer, **options)


def assert_same_weights(actual, expected):
    assert max((expected[name] - value).abs().max() for name, value in policy().state_dict().items()) > 1e-3
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-4, atol=2e-6)


def logged(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
