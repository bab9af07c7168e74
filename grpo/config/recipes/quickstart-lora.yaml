# The quickstart's task, learned by a LoRA adapter, which wants a higher rate.
extends: quickstart
model: {lora: {rank: 16}}
rewards: [{name: number, args: {pick: first}}]
optimizer: {lr: 3.0e-4}
