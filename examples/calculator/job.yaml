# Teaches a small model to use a calculator. The reward only checks the final answer.
#
#   ./rankherd run examples/calculator/warm_up.yaml --out runs/warm-up
#   ./rankherd run examples/calculator/job.yaml model=runs/warm-up/model
name: calculator
model: ../../runs/warm-up/model
steps: 10
data:
  train: problems.jsonl
  validation: held_out.jsonl
  prompts_per_step: 4
episode:
  tools: [tools.py:calculate]
  max_turns: 2
reward:
  - builtin: gsm8k  # 1 if the last number in the last reply is the answer
grpo:
  samples_per_prompt: 8
  kl_coef: 0
optimizer:
  lr: 3.0e-6
rollout:
  max_new_tokens: 96
validation:
  every: 5
log:
  samples: true
