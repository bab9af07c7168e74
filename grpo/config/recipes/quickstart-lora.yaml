# The quickstart's task, learned by a LoRA adapter, which wants a higher rate.
extends: quickstart
model: {lora: {rank: 16}}
optimizer: {lr: 3.0e-4}
