"""The method: recipes, prompts, rollouts, rewards, advantages, loss and packing."""
