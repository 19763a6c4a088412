# Needs no network: a tiny model with random weights learns to count, as in "after 6:" -> "7".
name: offline
model: tiny-model
steps: 60
data:
  train: data/next_digit.jsonl
  chat_template: none
  prompts_per_step: 10
reward:
  - builtin: exact
grpo:
  samples_per_prompt: 64
  kl_coef: 0.05
optimizer:
  lr: 1.0e-3
rollout:
  max_new_tokens: 1
