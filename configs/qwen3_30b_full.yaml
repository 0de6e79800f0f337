# All of Qwen3-30B-A3B with GSM8K, on two hosts of eight 80 GB GPUs: one trains and one serves. It has not run on GPUs.
#   sbatch --nodes 2 configs/launch/slurm.sh configs/qwen3_30b_full.yaml
# docs/sizing.md has the two commands for hosts without Slurm.
steps: 200

model:
  name: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
  gradient_checkpointing: true

parallel:
  experts: 8

data:
  prompts: openai/gsm8k
  subset: main
  prompt_column: question
  chat: true
  system_prompt: Solve the problem and put the final answer in \boxed{}.
  template_options:
    enable_thinking: false

rollout:
  groups: 128
  group_size: 8
  max_new_tokens: 2048
  resample_rounds: 2
  mask_truncated: true

sampler:
  kind: vllm
  max_staleness: 1
  server:
    timeout: 1800

loss:
  preset: dapo
  weight: truncate  # so the clip bounds the update, and not the mismatch: see docs/ablation.md

batch:
  minibatches: 4
  micro_tokens: 8192  # weights, gradients and Adam's moments leave room for no more

optimizer:
  lr: 1.0e-6
  warmup_steps: 10

evaluation:
  prompts: openai/gsm8k
  split: test
  max_prompts: 512
  every: 10

checkpoint:
  every: 20
  rollouts_every: 20
