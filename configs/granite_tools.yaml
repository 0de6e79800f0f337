# Granite calls a calculator through its own chat template's tool calls.
#   accelerate launch train.py --config configs/granite_tools.yaml
steps: 50
cpu_threads: all

model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  lora:
    rank: 16

data:
  prompts: ../data/arithmetic_train.jsonl
  chat: true

rollout:
  groups: 16
  group_size: 8
  max_new_tokens: 80
  tools: [trainers.tasks.calculator:calculate]
  max_turns: 3

loss:
  preset: reinforce  # with one update a step, a clip only slows learning: see docs/ablation.md

batch:
  micro_tokens: 1024

optimizer:
  lr: 5.0e-5

evaluation:
  prompts: ../data/arithmetic_test.jsonl
  samples: 4
  every: 10
