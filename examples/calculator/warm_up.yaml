# Shows the model what a tool call looks like, which job.yaml needs. Most of the demonstrations
# answer without the calculator, so the model does not yet learn that it should use it.
name: calculator-warm-up
algorithm: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
epochs: 1
data:
  train: demonstrations.jsonl
  chat_template: template.jinja
  prompts_per_step: 8
optimizer:
  lr: 1.0e-4
  schedule: linear
