# Full fine-tuning of Qwen3-30B-A3B on GSM8K, sampled by a vLLM server. A starting point: it has not run on GPUs.
# Start the server on GPUs of its own, with the flags in docs/samplers.md and this model, and then:
#   accelerate launch --config_file configs/accelerate/eight_gpus.yaml train.py --config configs/qwen3_30b_vllm.yaml
# Weights, gradients and Adam's moments take 490 GB over the trainer's GPUs. On eight of 80 GB, add
# parallel.experts=8 batch.micro_tokens=8192. For other sizes, --dry-run finds settings that fit: see docs/sizing.md.
steps: 200

model:
  name: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
  gradient_checkpointing: true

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
    url: http://127.0.0.1:8000  # the server must see the run's folder under the same path
    timeout: 1800

loss:
  preset: dapo
  weight: truncate  # so the clip bounds the update, and not the mismatch: see docs/ablation.md

batch:
  minibatches: 4
  micro_tokens: 16384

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
