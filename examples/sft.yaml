# Supervised fine-tuning on GSM8K's worked solutions. Get train.jsonl and test.jsonl from
# github.com/openai/grade-school-math, and name them when you start:
#
#   ./rankherd run examples/sft.yaml data.train=PATH/train.jsonl data.validation=PATH/test.jsonl
#
# Add policy.lora={} to train only adapters.
name: sft
algorithm: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
data:
  train: gsm8k/train.jsonl
  validation: gsm8k/test.jsonl
  prompt_key: question
  completion_key: answer
  prompts_per_step: 8
optimizer:
  lr: 1.0e-4
