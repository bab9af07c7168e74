"""A group of an agent's episodes. Each makes its own requests, so the group's prompt is known only at the end."""

from collections.abc import Callable
from dataclasses import replace

from gpu.generators.pending_group import PendingGroup
from gpu.generators.protocol import Request
from grpo.algorithm.rollouts import Assignment, Group
from grpo.data.tokenizer import Tokenizer
from grpo.errors import EnvironmentFailed
from grpo.turns.agents.state import AgentState
from grpo.turns.exchange import Answer
from grpo.turns.trees import shared_length


class AgentGroup(PendingGroup[AgentState]):
    def __init__(
        self, assignment: Assignment, tokenizer: Tokenizer, new_episode: Callable[[], AgentState], copies: int
    ) -> None:
        super().__init__(assignment, tokenizer, new_episode, copies)
        self.prepare(None, None)  # The row's own prompt stands in, if no request is ever answered.

    @property
    def warnings(self) -> set[str]:
        return {warning for episode in self.episodes for warning in episode.warnings}

    def after_reset(self, copy: int, answer: Answer) -> None:
        if answer.is_done:
            raise EnvironmentFailed(
                f"On {self.problem.origin}, the agent returned without a request to the model. "
                "It must use the client that it is given, or the one at OPENAI_BASE_URL."
            )
        self.episodes[copy].after_reset(answer)

    def next_request(self, copy: int) -> Request:
        episode = self.episodes[copy]
        ids = episode.ids
        first = episode.exchanges[0].context if episode.exchanges else ids[: len(ids) - len(episode.log.begun.ids)]
        shared = len(first) if shared_length(first, ids) == len(first) else None
        return Request(ids, self.sampling_seed(copy), limit=episode.reply_limit, shared=shared)

    def as_finished(self) -> Group:
        assert self.request
        first = next((episode.exchanges[0] for episode in self.episodes if episode.exchanges), None)
        problem = replace(self.problem, prompt=first.request.messages) if first else self.problem
        prompt = first.context if first else self.request.prompt_ids
        completions = tuple(episode.completion_after(prompt) for episode in self.episodes)
        answer = None if problem.answer is None else str(problem.answer)
        return Group(
            self.assignment.id,
            self.assignment.problem_index,
            problem.text,
            prompt,
            completions,
            answer,
            set=problem.set.name,
        )
