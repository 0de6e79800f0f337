"""TRL's GRPOTrainer on the embedded sampler, with its routes and supports replayed.

accelerate launch examples/trl_grpo.py ibm-granite/granite-3.1-1b-a400m-instruct outputs/trl
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig

from replay.integrations.trl import ReplayGRPOTrainer
from replay.samplers import SamplerConfig, build_sampler


def correct_sum(completions, answer, **_):
    return [float(expected in completion) for completion, expected in zip(completions, answer, strict=True)]


def main(model_name, output_dir, steps=20):
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    sums = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a in range(500, 520) for b in range(690, 710)]
    config = GRPOConfig(
        output_dir,
        max_steps=steps,
        max_completion_length=8,
        num_generations=4,
        top_k=20,
        top_p=0.95,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    # The sampler copies the model where it finds it.
    model.to(config.device)
    with build_sampler(SamplerConfig(), model, stop_token_ids=[tokenizer.eos_token_id]) as sampler:
        trainer = ReplayGRPOTrainer(
            model,
            correct_sum,
            config,
            train_dataset=Dataset.from_list(sums),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]),
            sampler=sampler,
            recipe="dapo",
        )
        trainer.train()
    return trainer


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
