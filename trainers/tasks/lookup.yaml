# A small MoE learns to call a tool, on a CPU. The first command writes the model, the data and a copy of this file.
#   python -m trainers.tasks.lookup runs/lookup
#   python train.py --config runs/lookup/lookup.yaml
# For the same through an `openai` agent loop, add:
#   rollout.tools=null reward.functions=null rollout.agent=trainers.tasks.lookup:agent
steps: 20

model:
  name: ./model
  dtype: float32

data:
  prompts: ./train.jsonl

rollout:
  groups: 8
  group_size: 8
  max_new_tokens: 12
  top_k: 12
  tools: [trainers.tasks.lookup:look_up]
  max_turns: 2

sampler:
  embedded:
    precision: fp32

reward:
  functions: [trainers.tasks.lookup:exact]

optimizer:
  lr: 3.0e-4
  warmup_steps: 4

evaluation:
  prompts: ./test.jsonl
  every: 20
