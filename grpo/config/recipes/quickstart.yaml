# Teaches a small model to pick one person's age out of three, and then to stop. It takes a few minutes on two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:ages/train", eval: "builtin:ages/eval"}
rewards: [{name: number, args: {pick: first}}, {name: overlong, weight: 0.2}]
steps: 32
rollout: {prompts: 8, group: 8, max_new_tokens: 10}
algorithm: {aggregation: token}
optimizer: {lr: 3.0e-5}
checkpoint: {every: 16, keep: 1}
evaluate: {every: 32}
