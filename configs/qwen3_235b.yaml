# All of Qwen3-235B-A22B with GSM8K, on 20 hosts of eight 80 GB GPUs: 16 train and four serve. It has not run on GPUs.
#   SERVERS=4 sbatch --nodes 20 configs/launch/slurm.sh configs/qwen3_235b.yaml
# With LoRA, three hosts are enough:
#   sbatch --nodes 3 configs/launch/slurm.sh configs/qwen3_235b.yaml model.lora.rank=32 optimizer.lr=2e-5
steps: 200

model:
  name: Qwen/Qwen3-235B-A22B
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
  groups: 256
  group_size: 8
  max_new_tokens: 2048
  resample_rounds: 2
  mask_truncated: true

sampler:
  kind: vllm
  max_staleness: 1
  server:
    timeout: 3600

loss:
  preset: dapo
  weight: truncate  # so the clip bounds the update, and not the mismatch: see docs/ablation.md

batch:
  minibatches: 2
  micro_tokens: 8192

optimizer:
  lr: 1.0e-6
  warmup_steps: 10

evaluation:
  prompts: openai/gsm8k
  split: test
  max_prompts: 512
  every: 10

checkpoint:
  every: 20  # each is 2.8 TB
  rollouts_every: 20
