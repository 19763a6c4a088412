# Distils SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, on prompts that ../make_data.py wrote.
driver: distill.py:main
model: HuggingFaceTB/SmolLM2-135M-Instruct
frozen:
  - {name: teacher, model: HuggingFaceTB/SmolLM2-360M-Instruct}
steps: 20
data:
  train: ../data/addition.jsonl
  validation: ../data/held_out_addition.jsonl
  prompts_per_step: 8
grpo:
  kl_coef: 0  # Starts no reference.
  samples_per_prompt: 4
optimizer:
  lr: 1.0e-5
rollout:
  max_new_tokens: 16
