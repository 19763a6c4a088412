# The quickstart's task with PPO. The critic starts as a copy of the model with a new value head.
name: ppo
algorithm: ppo
model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 25
data:
  train: data/addition.jsonl
  prompts_per_step: 4
reward:
  - builtin: gsm8k
grpo:
  samples_per_prompt: 8
optimizer:
  lr: 3.0e-6
critic:
  lr: 1.0e-5
rollout:
  max_new_tokens: 10
