"""Tries the rewards for `grpoflow check`, on made-up replies, as there is no model yet to write one."""

import json
from itertools import islice

from checkpoints.inputs import Inputs, Trial
from gpu.scorers.scorer import Scorer, ToScore
from grpo.algorithm.rollouts import Episode
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.rewards.arguments import Reply, ScoringContext

WRONG_REPLY = "I do not know."
_TRIED_ROWS = 3


def try_rewards(inputs: Inputs, scorer: Scorer, tokenizer: Tokenizer) -> tuple[list[Trial], list[str]]:
    """Every reward, on a few rows only, since a call may cost money. Returns the trials, and warnings."""
    problems = (problem for data in inputs.scored_sets for problem in islice(data, _TRIED_ROWS))
    groups = [made_up_group(inputs, tokenizer, one, [reference_of(one) or "42", WRONG_REPLY]) for one in problems]
    scored = scorer.score(groups, first_step(inputs))
    return [
        Trial(group.problem.origin, reply.text, score)
        for group, scores in zip(groups, scored.scores, strict=True)
        for reply, score in zip(group.replies, scores, strict=True)
    ], scored.warnings


def made_up_group(inputs: Inputs, tokenizer: Tokenizer, problem: Problem, texts: list[str]) -> ToScore:
    is_played = inputs.turn_code.of(problem.set).environment is not None

    def reply(text: str) -> Reply:
        episode = Episode([{"role": "assistant", "content": text}], "done", 0.0) if is_played else None
        return Reply(text, tokenizer.encode_reply(text), False, episode)

    return ToScore(f"{problem.set} {problem.origin} {texts}", problem, [*map(reply, texts)])


def first_step(inputs: Inputs) -> ScoringContext:
    return ScoringContext(1, inputs.recipe.steps, inputs.recipe.rollout.max_new_tokens)


def reference_of(problem: Problem) -> str | None:
    if isinstance(problem.answer, list | dict):  # With `data.strict: false`.
        return json.dumps(problem.answer, ensure_ascii=False, default=str)
    return problem.answer if isinstance(problem.answer, str) else None
