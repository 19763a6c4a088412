# Grade-school maths, sized for a small machine. Get train.jsonl from
# github.com/openai/grade-school-math, and name it when you start:
#
#   ./rankherd run examples/gsm8k.yaml data.train=PATH/train.jsonl
#
# This small model solves very few of the problems, so many steps have no reward to learn from.
# With a GPU, name a stronger one with model=...
name: gsm8k
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 100
data:
  train: gsm8k/train.jsonl
  prompt_key: question
  answer_key: answer
  prompts_per_step: 4
  max_prompt_tokens: 512
reward:
  - builtin: gsm8k
grpo:
  samples_per_prompt: 8
optimizer:
  lr: 3.0e-6
policy:
  micro_batch_tokens: 2048
rollout:
  max_new_tokens: 256
log:
  samples: true
