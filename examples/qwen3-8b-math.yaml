# Long reasoning on maths, for 2 nodes of 8 GPUs with 80 GB each. See what it needs, and submit it:
#
#   ./rankherd plan examples/qwen3-8b-math.yaml
#   ./rankherd submit examples/qwen3-8b-math.yaml data.train=PATH/train.jsonl --out /shared/runs/math
#
# The keys under `data` fit train.jsonl of github.com/openai/grade-school-math. This job has been
# planned, and its layout trained on a tiny model; it has not been run at this size.
name: qwen3-8b-math
model: Qwen/Qwen3-8B
device: cuda
steps: 200
resources: {nodes: 2, slots_per_node: 8}
data:
  train: gsm8k/train.jsonl
  prompt_key: question
  prompts_per_step: 128
  max_prompt_tokens: 1024
  overlong: drop
reward:
  - builtin: gsm8k
grpo:
  samples_per_prompt: 8
  mini_batch_prompts: 32
  clip_high: 0.28
policy:
  parallel: {dp: auto, tp: 2, cp: 2, sp: true, zero: 3}  # dp comes to 4
  micro_batch_tokens: 65536
  activation_checkpointing: true
rollout:
  parallel: {tp: 2}
  memory_fraction: 0.6
  max_new_tokens: 8192
