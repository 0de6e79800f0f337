# LoRA on Qwen3-30B-A3B with GSM8K, on one host of eight 80 GB GPUs: four train and four serve. It has not run on GPUs.
#   configs/launch/one_host.sh configs/qwen3_30b_lora.yaml
steps: 200

model:
  name: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
  gradient_checkpointing: true
  lora:
    rank: 32

parallel:
  experts: 4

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
  micro_tokens: 16384

optimizer:
  lr: 2.0e-5
  warmup_steps: 10

evaluation:
  prompts: openai/gsm8k
  split: test
  max_prompts: 512
  every: 10

checkpoint:
  every: 20
  rollouts_every: 20
