# Responses of up to 14,336 tokens, for 16 nodes of 8 GPUs with 80 GB each. See what it needs, with
# no download, and submit it:
#
#   ./rankherd plan examples/qwen2.5-32b-long.yaml model=examples/shapes/qwen2.5-32b
#   ./rankherd submit examples/qwen2.5-32b-long.yaml data.train=PATH/train.parquet --out /shared/runs/long
#
# This job has been planned, and its layout trained on a tiny model; it has not been run at this size.
name: qwen2.5-32b-long
model: Qwen/Qwen2.5-32B
device: cuda
steps: 200
resources: {nodes: 16, slots_per_node: 8}
data:
  train: math/train.parquet
  prompts_per_step: 128
  max_prompt_tokens: 2048
  overlong: drop
reward:
  - builtin: gsm8k
grpo:
  samples_per_prompt: 16
  mini_batch_prompts: 32
policy:
  parallel: {dp: auto, tp: 8, cp: 2, sp: true, zero: 1}  # dp comes to 8
  micro_batch_tokens: 65536
  activation_checkpointing: true
rollout:
  parallel: {tp: 4}
  max_new_tokens: 14336
