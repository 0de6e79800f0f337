# The quick start, which is what a run without a model.name does. Its model and prompts are made on the spot.
steps: 64

model:
  dtype: float32

rollout:
  groups: 16
  group_size: 8
  max_new_tokens: 8
  top_k: 8
  top_p: 0.95

sampler:
  embedded:
    precision: int4  # so that the mismatch is large enough to see

reward:
  functions: [trainers.quickstart.task:exact]

optimizer:
  lr: 2.0e-4
  warmup_steps: 8  # Adam's first steps move every weight by the whole rate, which can wreck so small a model

evaluation:
  every: 10

check:
  summary: true
