# The task of ../offline.yaml, learnt by imitating the model's own best answers.
name: rejection-sampling
driver: build/rejection_sampling
model: ../tiny-model
steps: 40
arguments:
  candidates: 64  # for each prompt
  keep: 1         # the best so many of them
  min_reward: 1   # that score at least this
data:
  train: ../data/next_digit.jsonl
  validation: ../data/next_digit.jsonl
  chat_template: none
  prompts_per_step: 10
reward:
  - builtin: exact
grpo:
  kl_coef: 0  # Starts no reference.
optimizer:
  lr: 3.0e-3
rollout:
  max_new_tokens: 1
