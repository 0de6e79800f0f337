# The cure for a collapse, on a CPU. `make collapse` builds the task, and trains with and without the corrections.
# docs/ablation.md has the results.
steps: 150

model:
  name: ../runs/cipher/model
  dtype: float32

data:
  prompts: ../runs/cipher/prompts.jsonl

rollout:
  groups: 4
  group_size: 8
  max_new_tokens: 3
  top_k: 0
  top_p: 1.0

sampler:
  top_logprobs: 16  # the whole vocabulary, so that centering is exact
  embedded:
    precision: fp32
    offset: 0.2  # the first condition for a collapse: an error that is the same at every step

reward:
  functions: [trainers.tasks.cipher:right_digits]

loss:
  preset: reinforce  # with token ratios truncated at 2
  centering: true
  advantages: reward  # the second condition: no baseline

optimizer:
  lr: 1.0e-3

evaluation:
  prompts: ../runs/cipher/prompts.jsonl  # all 64 prompts, so none is held out
  samples: 4
  every: 150

check:
  samples: 0  # the mismatch is wanted

checkpoint:
  every: 150

wandb:
  mode: disabled
