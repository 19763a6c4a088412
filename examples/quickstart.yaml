# Teaches a small chat model to answer a sum within a few tokens. At first it mostly rambles until
# it is cut off. make_data.py wrote the prompts.
name: quickstart
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 25
data:
  train: data/addition.jsonl
  prompts_per_step: 4
reward:
  - builtin: gsm8k  # 1 if the last number in the response is the answer
grpo:
  samples_per_prompt: 8
optimizer:
  lr: 3.0e-6
rollout:
  max_new_tokens: 10
log:
  samples: true
