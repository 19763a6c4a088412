# Questions on diagrams, for 2 nodes of 8 GPUs with 80 GB each. See what it needs, with no download,
# and submit it:
#
#   ./rankherd plan examples/qwen3-vl-30b-a3b-geometry.yaml model=examples/shapes/qwen3-vl-30b-a3b
#   ./rankherd submit examples/qwen3-vl-30b-a3b-geometry.yaml data.train=PATH/train.parquet --out /shared/runs/geometry
#
# The data is as verl prepares Geometry3K. This job has been planned, and its layout trained on a
# tiny model; it has not been run at this size.
name: qwen3-vl-30b-a3b-geometry
model: Qwen/Qwen3-VL-30B-A3B-Instruct
device: cuda
steps: 200
resources: {nodes: 2, slots_per_node: 8}
data:
  train: geo3k/train.parquet
  prompts_per_step: 128
  max_prompt_tokens: 1024
  max_pixels: 786432  # 768 tokens
  overlong: drop
reward:
  - python: boxed_reward.py:compute_score
grpo:
  samples_per_prompt: 5
  mini_batch_prompts: 32
  kl_coef: 0.01
policy:
  parallel: {dp: 2, tp: 4, pp: 2, ep: 8, sp: true, zero: 1}
  micro_batch_tokens: 16384
  activation_checkpointing: true
  offload: true
reference:
  offload: true
rollout:
  parallel: {tp: 4}
  max_new_tokens: 2048
