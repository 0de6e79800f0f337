"""Replay in a loop of your own, with gradient accumulation and any number of ranks.

accelerate launch examples/own_loop.py ibm-granite/granite-3.1-1b-a400m-instruct data/granite_rollouts.jsonl.xz
"""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import replay


def update(accelerator, model, optimizer, batch, advantages, recipe="ppo"):
    """One optimiser step. Every rank passes the same batch, with a sample or more for each micro-batch of each rank."""
    own_rows = torch.arange(accelerator.process_index, len(batch), accelerator.num_processes)
    splits = own_rows.tensor_split(accelerator.gradient_accumulation_steps)
    micro_batches = [(batch[rows].to(accelerator.device), advantages[rows].to(accelerator.device)) for rows in splits]

    totals = replay.totals([micro.mask for micro, _ in micro_batches])
    metrics = replay.Metrics()
    for micro, advantage in micro_batches:
        with accelerator.accumulate(model):
            scores = replay.score(model, micro)
            out = replay.policy_loss(
                scores.logprobs, micro.sampler_logprobs, advantage, micro.mask, recipe=recipe, totals=totals
            )
            # The loss is already divided by the whole step's count, so undo the division that backward makes.
            accelerator.backward(out.loss * accelerator.gradient_accumulation_steps)
            optimizer.step()
            optimizer.zero_grad()
        metrics += scores.metrics + out.metrics
    return metrics.reduce()


def reward(experience, tokenizer):
    completion = tokenizer.decode(experience.tokens[experience.prompt_length :])
    return float(str(experience.info["answer"]) in completion)


def main(model_name, rollouts_path, samples_per_step=16):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"]))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))

    rollouts = replay.collate(replay.load(rollouts_path))
    advantages = replay.group_advantages([reward(each, tokenizer) for each in rollouts.experiences], rollouts.groups)
    for step in range(len(rollouts) // samples_per_step):
        rows = slice(step * samples_per_step, (step + 1) * samples_per_step)
        metrics = update(accelerator, model, optimizer, rollouts[rows], advantages[rows])
        accelerator.print(f"step {step}: k1 {metrics['mismatch/k1']:.4f}, k3 {metrics['mismatch/k3']:.4f}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
