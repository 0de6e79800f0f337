# LoRA steps for Granite on 64 rollouts that a real vLLM sampled, with its routes and supports replayed.
# Runs on a CPU or a GPU:  accelerate launch train.py --config configs/granite_recorded.yaml
# Only step 1 shows the mismatch at equal weights. After it, the ratios also hold how far training has moved.
steps: 4
cpu_threads: all

model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  lora:
    rank: 16

data:
  rollouts: ../data/granite_rollouts.jsonl.xz

rollout:
  groups: 8  # of 16, so four steps are two passes

reward:
  functions: [trainers.tasks.maths:correct]

batch:
  micro_tokens: 640

optimizer:
  lr: 5.0e-5

wandb:
  name: granite-recorded
