"""Plays with replies that make no sense, as an untrained model will, so that `grpoflow check` finds what breaks."""

from dataclasses import replace

import numpy as np

from gpu.environments.pool import EnvironmentPool
from gpu.generators.agent_group import AgentGroup
from gpu.scorers.trials import WRONG_REPLY
from grpo.algorithm.rollouts import Assignment, GroupId
from grpo.config.recipe import Recipe
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput, EnvironmentFailed
from grpo.planning.schedule import Schedule
from grpo.turns.agents.state import AgentState
from grpo.turns.exchange import Answer, Close, Question, Reset, Respond, Step
from grpo.turns.unfinished import Tokens


def try_environment(environments: EnvironmentPool, problem: Problem) -> str:
    """Plays one step, and returns the first observation."""
    opening, *_ = [_answer(environments, problem, one) for one in (Reset(problem.row), Step(WRONG_REPLY), Close())]
    return opening.observations[0]


def try_agent(
    environments: EnvironmentPool, tokenizer: Tokenizer, problem: Problem, recipe: Recipe, longest_request: int
) -> tuple[Problem, list[str]]:
    """Plays a whole episode. Returns the problem with the agent's first request as its prompt, and warnings."""
    episode = AgentState(tokenizer, recipe.turns, Schedule(recipe).training_sampling, longest_request)
    group = AgentGroup(Assignment(GroupId(0, 0, 0), 0, problem, 0), tokenizer, lambda: episode, 1)
    reply = np.append(tokenizer.encode_reply(WRONG_REPLY), sorted(tokenizer.stop_ids)[:1]).astype(np.int32)
    try:
        group.after_reset(0, _answer(environments, problem, Reset(problem.row)))
    except EnvironmentFailed as failure:
        raise BadInput(str(failure)) from None
    while not episode.ending:
        ids = reply[: episode.reply_limit]
        episode.extend_reply(Tokens(ids, np.zeros(len(ids), np.float32), np.zeros(len(ids), np.int32)))
        episode.after_answer(_answer(environments, problem, episode.end_reply()))
    shown = replace(problem, prompt=episode.exchanges[0].request.messages) if episode.exchanges else problem
    return shown, sorted(episode.warnings)


def _answer(environments: EnvironmentPool, problem: Problem, question: Question) -> Answer:
    environments.ask((0, 0), question, 0, problem.set)
    ((_, answer),) = environments.answers(0, at_least_one=True)
    if not isinstance(answer, Answer) or answer.failure:
        action = f"\nAction: {WRONG_REPLY!r}" if isinstance(question, Step | Respond) else ""
        raise BadInput(f"On {problem.origin}, {getattr(answer, 'failure', answer)}{action}")
    return answer
