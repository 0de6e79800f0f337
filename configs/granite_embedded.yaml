# Online RL for Granite with LoRA, sampled in the training process. Sized for one GPU:
#   accelerate launch train.py --config configs/granite_embedded.yaml
# On a CPU, add:  steps=2 rollout.groups=2 rollout.group_size=4 evaluation.prompts=null
# For GSM8K, add: data.prompts=openai/gsm8k evaluation.prompts=openai/gsm8k data.subset=main data.prompt_column=question
steps: 50
cpu_threads: all

model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
  lora:
    rank: 16

data:
  prompts: ../data/arithmetic_train.jsonl
  chat: true
  system_prompt: Work the problem out briefly and end with the final number.

rollout:
  groups: 16
  group_size: 8
  max_new_tokens: 128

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

checkpoint:
  every: 10
