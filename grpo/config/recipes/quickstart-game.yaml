# Teaches a small model to walk through three rooms, by reading in each which door is open.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:doors/train", eval: "builtin:doors/eval"}
environment: grpo.turns.toy:Doors
turns: {max: 3, max_reply_tokens: 4, max_observation_tokens: 64}
steps: 28
rollout: {prompts: 8, group: 6, max_new_tokens: 128}
algorithm: {aggregation: token}
optimizer: {lr: 3.0e-5}
checkpoint: {every: 28, keep: 1}
evaluate: {every: 28, prompts: 50}
