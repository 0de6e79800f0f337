# Tool use: Granite may call a calculator between its replies. trainers/tasks/calculator.py is the whole environment.
#   accelerate launch train.py --config configs/granite_calculator.yaml
steps: 50
cpu_threads: all

model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  lora:
    rank: 16

data:
  prompts: ../data/arithmetic_train.jsonl
  chat: true
  system_prompt: >-
    You have a calculator. To use it, reply with nothing but an expression in tags, such as <calc>7 * 6 - 2</calc>.
    When you have the result, reply with the final number.

rollout:
  groups: 16
  group_size: 8
  max_new_tokens: 64
  environment: trainers.tasks.calculator:environment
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
