# The job of ../quickstart.yaml, with its algorithm written in Python.
driver: grpo.py:main
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 25
data:
  train: ../data/addition.jsonl
  prompts_per_step: 4
reward:
  - builtin: gsm8k
grpo:
  samples_per_prompt: 8
optimizer:
  lr: 3.0e-6
rollout:
  max_new_tokens: 10
log:
  samples: true
