"""From assignments to groups, the same for every backend."""

from collections.abc import Sequence

import numpy as np

from gpu.generators.protocol import Generator, Request
from grpo.rollouts import Assignment, Completion, Group, Sampling
from grpo.tokenizer import Tokenizer


def roll_out(
    generator: Generator, tokenizer: Tokenizer, assignments: Sequence[Assignment], sampling: Sampling
) -> list[Group]:
    requests = [Request(tokenizer.encode(assignment.problem), assignment.seed) for assignment in assignments]
    groups = []
    for assignment, request, samples in zip(
        assignments, requests, generator.generate(requests, sampling, tokenizer.stop_ids), strict=True
    ):
        completions = tuple(
            Completion(
                ids=sample.ids,
                logprobs=sample.logprobs,
                loss_mask=np.ones(len(sample.ids), bool),
                text=tokenizer.decode(sample.ids),
                truncated=int(sample.ids[-1]) not in tokenizer.stop_ids,
            )
            for sample in samples
        )
        problem = assignment.problem
        answer = None if problem.answer is None else str(problem.answer)
        groups.append(
            Group(assignment.id, assignment.problem_index, problem.text, request.prompt_ids, completions, answer)
        )
    return groups
