# Trains a small chat model on sums and differences of two or three numbers, and measures its accuracy
# on 500 other ones. First run make_sums.py, in a Python that has the package reasoning-gym.
name: chain-sum
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 80
data:
  train: train.jsonl
  validation: test.jsonl
  prompts_per_step: 8
reward:
  - builtin: gsm8k  # 1 if the last number in the response is the answer
grpo:
  samples_per_prompt: 8
  kl_coef: 0
optimizer:
  lr: 5.0e-6
rollout:
  max_new_tokens: 24
validation:
  before_training: true
  every: 20
checkpoint:
  every: 0
  keep_best: 1
