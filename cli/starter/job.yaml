# Teaches a small chat model to answer a sum within a few tokens. At first it mostly rambles until
# it is cut off. Paths are relative to this file, and docs/keys.md has every key.
name: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name or a folder
steps: 25
data:
  train: addition.jsonl  # a prompt and an answer in each row; or Parquet, JSON, CSV
  prompts_per_step: 4
reward:
  - python: reward.py:compute_score
grpo:
  samples_per_prompt: 8
optimizer:
  lr: 3.0e-6
rollout:
  max_new_tokens: 10
log:
  samples: true
