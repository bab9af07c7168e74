"""From the results of a completion's rewards to its score."""

import hashlib
import math
from collections.abc import Sequence

from grpo.algorithm.rollouts import Score
from grpo.errors import RewardFailed
from grpo.rewards.answers import answer_in
from grpo.rewards.arguments import Reply
from grpo.rewards.reasoning import split_reply
from grpo.rewards.results import RewardResult
from grpo.rewards.settings import Reward, pass_marks

_LONGEST_ANSWER = 100


def total_score(
    rewards: Sequence[Reward], reply: Reply, results: Sequence[RewardResult | None], *, keeps_answer: bool = False
) -> Score:
    """A result is None if its call has failed."""
    if reply.episode and reply.episode.failure:  # How it would have ended is not known.
        return Score(None, dict.fromkeys(reward.label for reward in rewards))
    parts: dict[str, float | None] = {}
    weighted = []
    for reward, result in zip(rewards, results, strict=True):
        parts[reward.label] = result.score if result else None
        parts |= {f"{reward.label}/{name}": value for name, value in (result.details if result else {}).items()}
        if result and result.score is not None:
            weighted.append(reward.weight * result.score)
    if not math.isfinite(sum(weighted)):
        raise RewardFailed(f"The weighted sum of the scores {parts} is not a finite number.")
    # Without a score that was due, the sum of the others would count the failure against the completion.
    total = sum(weighted) if weighted and None not in results else None
    return Score(total, parts, _answer(rewards, reply, results) if keeps_answer else None)


def _answer(rewards: Sequence[Reward], reply: Reply, results: Sequence[RewardResult | None]) -> str | None:
    """By the first reward that decides whether the completion passes, and that extracts one."""
    marks, final = pass_marks(rewards), split_reply(reply.text, reply.begins_in_reasoning).final
    for reward, result in zip(rewards, results, strict=True):
        answer = result.answer if result and result.answer is not None else answer_in(final, reward.name, reward.args)
        if reward.label in marks and answer is not None:
            is_short = len(answer) <= _LONGEST_ANSWER
            return answer if is_short else f"{answer[:80]}… {hashlib.sha256(answer.encode()).hexdigest()[:16]}"
    return None
