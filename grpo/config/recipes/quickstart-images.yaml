# Teaches a small vision-language model to count circles.
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, freeze_vision: true}
data:
  train: "builtin:circles/train"
  eval: "builtin:circles/eval"
  # One tile an image instead of seventeen, which a CPU can afford.
  processor_args: {do_image_splitting: false}
rewards: [{name: number, args: {pick: first}}]
steps: 14
rollout: {prompts: 4, group: 8, max_new_tokens: 3}
optimizer: {lr: 1.0e-5}
checkpoint: {every: 14, keep: 1}
# A group shares its pass through the tower, so several samples cost little more than one.
evaluate: {every: 14, prompts: 24, samples: 8, temperature: 1.0}
