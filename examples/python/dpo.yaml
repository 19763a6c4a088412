# Teaches a small chat model to prefer the right sum to a wrong one. ../make_data.py wrote the rows.
driver: dpo.py:main
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
arguments:
  beta: 0.1
data:
  train: ../data/preferences.jsonl
  prompts_per_step: 8
grpo:
  kl_coef: 1  # Any value above 0 starts the reference model. This driver does not use the value.
  samples_per_prompt: 2
optimizer:
  lr: 3.0e-6
rollout:
  max_new_tokens: 16
