# Teaches a small model to look an age up with a tool. At first it often makes the tool's result up instead.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:lookups/train", eval: "builtin:lookups/eval"}
tools: [grpo.turns.toy:age_of]
rewards: [number]
turns: {max: 2, max_reply_tokens: 40}
steps: 6
rollout: {prompts: 2, group: 8, max_new_tokens: 90}
optimizer: {lr: 1.0e-5}
checkpoint: {every: 6, keep: 1}
evaluate: {every: 6, prompts: 20, samples: 2, temperature: 1.0}
