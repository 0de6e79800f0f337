# The experiment of configs/collapse.yaml on Granite, in full. Sized for one GPU of 80 GB, and not yet run on one.
#   accelerate launch train.py --config configs/granite_collapse.yaml
# Uncorrected, add:        loss.weight=none loss.centering=false replay.routes=false
# An exact sampler, add:   sampler.embedded.offset=0
steps: 300
cpu_threads: all

model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct

data:
  prompts: ../data/arithmetic_train.jsonl
  chat: true
  system_prompt: Work the problem out briefly and end with the final number.

rollout:
  groups: 32
  group_size: 8
  max_new_tokens: 128
  top_k: 0
  top_p: 1.0

sampler:
  top_logprobs: 128
  embedded:
    offset: 0.02  # The offset, the head of 128 and SGD's rate are those of the score centering paper, on Qwen3-0.6B.

loss:
  preset: reinforce
  centering: true
  advantages: reward

optimizer:
  name: sgd
  lr: 0.01

evaluation:
  prompts: ../data/arithmetic_test.jsonl
  samples: 4
  every: 50

check:
  samples: 0  # The mismatch is wanted.

checkpoint:
  every: 100
  keep: 1
