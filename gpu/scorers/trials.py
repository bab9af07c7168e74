"""Tries the rewards for `grpoflow check`, on made-up replies, as there is no model yet to write one."""

import json
from itertools import pairwise

from checkpoints.inputs import Inputs, Trial
from gpu.scorers.scorer import Scorer, ToScore
from grpo.errors import some_of
from grpo.problems import Problem
from grpo.redaction import resolved
from grpo.rewards.arguments import Occasion, Reply
from grpo.rewards.built_in import NEED_ANSWER
from grpo.rewards.settings import Reward
from grpo.rollouts import Episode
from grpo.tokenizer import Tokenizer

WRONG_REPLY = "I do not know."
_TRIED_ROWS, _PROVED_ROWS = 3, 300


def try_rewards(inputs: Inputs, scorer: Scorer, tokenizer: Tokenizer) -> tuple[list[Trial], list[str]]:
    """Every reward, on a few rows only, since a call may cost money. Returns the trials, and warnings."""
    recipe, groups = inputs.recipe, []
    for index in range(min(_TRIED_ROWS, len(inputs.data.train))):
        problem = inputs.data.train[index]
        texts = [_reference(problem), WRONG_REPLY]
        episodes = [
            Episode([{"role": "assistant", "content": t}], "done", 0.0) if recipe.environment else None for t in texts
        ]
        replies = [Reply(t, tokenizer.encode_reply(t), False, e) for t, e in zip(texts, episodes, strict=True)]
        groups.append(ToScore(str(index), problem, replies))
    scored = scorer.score(groups, Occasion(1, recipe.steps, recipe.rollout.max_new_tokens))
    return [
        Trial(group.problem.origin, reply.text, score)
        for group, scores in zip(groups, scored.scores, strict=True)
        for reply, score in zip(group.replies, scores, strict=True)
    ], scored.warnings


def prove_built_in_rewards(inputs: Inputs) -> list[str]:
    """On rows from all over the data, a reference must score, and the next row's must not. Says how that went."""
    train, findings = inputs.data.train, []
    problems = [train[at] for at in range(0, len(train), -(-len(train) // _PROVED_ROWS))]
    problems = [problem for problem in problems if isinstance(problem.answer, str)]
    for reward in (reward for reward in inputs.recipe.rewards if reward.name in NEED_ANSWER):
        missed = [f"{one.origin} ({one.answer[:40]!r})" for one in problems if not _scores(reward, one.answer, one)]
        confused = [
            f"{one.origin} ({one.answer[:40]!r} and {other.answer[:40]!r})"
            for one, other in pairwise(problems)
            if one.answer.strip() != other.answer.strip() and _scores(reward, other.answer, one)
        ]
        start = f"Of {len(problems)} rows, the reward `{reward.label}`"
        findings += [f"{start} gives {len(missed)} reference(s) no score: {some_of(missed, 5)}."] * bool(missed)
        findings += [
            f"{start} takes another row's reference for right in {len(confused)}: {some_of(confused, 5)}."
        ] * bool(confused)
        findings += [f"{start} scores each reference, and not the next row's."] * (not missed and not confused)
    return findings


def _scores(reward: Reward, reference: str, problem: Problem) -> bool:
    is_bare = reward.name == "math" and "\\boxed" not in reference
    reply = f"So it is \\boxed{{{reference}}}." if is_bare else reference
    try:
        return bool(NEED_ANSWER[reward.name](reply, problem.answer, **resolved(reward.args)))
    except ValueError:  # A reference that it cannot read.
        return False


def _reference(problem: Problem) -> str:
    if isinstance(problem.answer, list | dict):
        return json.dumps(problem.answer, ensure_ascii=False, default=str)
    return problem.answer if isinstance(problem.answer, str) and problem.answer else "42"
