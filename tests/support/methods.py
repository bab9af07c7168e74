"""A user's own advantages and losses."""

import torch


def grpo_advantage(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4) if len(rewards) > 1 else rewards * 0


def grpo_loss(logprobs, old_logprobs, advantages):
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def by_place_and_length(rewards, lengths):
    """It depends on the order of the whole group, and is not zero for equal rewards."""
    return rewards - lengths / lengths.sum() + torch.arange(len(rewards)) / 10


def of_the_whole_completion(logprobs, advantages, entropy):
    """Each token's loss depends on all the others."""
    return -advantages * logprobs.softmax(0) * logprobs + 0.1 * entropy * entropy.mean() + logprobs.cumsum(0) ** 2 / 999


def one_number(logprobs):
    return logprobs.sum()


def detached(old_logprobs):
    return old_logprobs


def misspelt(logprob):
    return logprob


def with_reference(logprobs, reference_logprobs):
    return logprobs - reference_logprobs


def unguarded(rewards):
    return (rewards - rewards.mean()) / rewards.std()
