"""Shows, for `grpoflow check`, whether each reward tells a row's own reference answer from another row's."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import pairwise

from checkpoints.inputs import Inputs
from gpu.scorers.pool import RunnerLost
from gpu.scorers.scorer import Scorer
from gpu.scorers.trials import WRONG_REPLY, first_step, made_up_group, reference_of
from grpo.data.data_set import DataSet
from grpo.data.problems import Problem, SetId
from grpo.data.tokenizer import Tokenizer
from grpo.errors import RewardFailed, some_of
from grpo.rewards.arguments import Caller
from grpo.rewards.built_in import BUILT_IN, NEED_ANSWER

_ROWS, _ROWS_AT_ONCE = 300, 5
# A function of the user's may call a service that costs money, and is then slow.
_SECONDS_FOR_OWN_REWARD = 10
_TAKES_THE_ANSWER = {"answer", "solution", "ground_truth", "ground_truths"}
# Ways to give an answer, of which a reward may ask for any.
_BOXED = "So it is \\boxed{%s}."
_FORMS = (
    "%s",
    _BOXED,
    "<think>So.</think>\n<answer>%s</answer>",
    f"<think>So.</think>\n{_BOXED}",
    "#### %s",
    "Answer: %s",
)

_Score = Callable[[list[tuple[Problem, list[str]]]], list[list[float]]]


def prove_rewards(inputs: Inputs, callers: Mapping[SetId, list[Caller]], tokenizer: Tokenizer) -> Iterator[str]:
    """On rows from all over the data. Says in sentences how that went."""
    for data in inputs.scored_sets:
        where = f"In {data.id.split}/{data.id.name}: " if data.id.name else ""
        yield from (where + sentence for sentence in _prove_on(data, inputs, callers[data.id], tokenizer))


def _prove_on(data: DataSet, inputs: Inputs, callers: list[Caller], tokenizer: Tokenizer) -> Iterator[str]:
    rows = [(problem, reference) for problem in data.spread(_ROWS) if (reference := reference_of(problem))]
    for caller, (at, _) in zip(callers, inputs.rewards.of_sets[data.id], strict=True):
        reward, signature = caller.reward, caller.signature
        is_a_judge = signature.is_async or reward.concurrency or reward.retries
        is_provable = signature.names & _TAKES_THE_ANSWER and (reward.name in NEED_ANSWER or not is_a_judge)
        if rows and not is_provable and reward.name not in BUILT_IN:
            why = "it may be a paid judge" if is_a_judge else "it has no parameter for the reference answer"
            yield f"The reward `{reward.label}` is not proved on the data, as {why}."
        elif rows and is_provable:
            try:
                with closing(Scorer(inputs.rewards.only(data.id, at, reward), 1)) as scorer:
                    yield from _findings(reward.label, reward.name, rows, partial(_scores, inputs, tokenizer, scorer))
            except (RewardFailed, RunnerLost) as error:
                yield f"A reference answer as the reply makes a reward fail. {str(error).partition(chr(10))[0]}"


def _findings(label: str, name: str, rows: list[tuple[Problem, str]], score: _Score) -> Iterator[str]:
    form = (_BOXED if name == "math" else "%s") if name in NEED_ANSWER else _best_form(rows[:_ROWS_AT_ONCE], score)
    if form is None:
        yield f"The reward `{label}` scores the first rows' references no higher than a wrong reply, in any usual form."
        return
    pairs, began = [*pairwise([*rows, rows[-1]])], time.monotonic()
    missed, confused, marks, tried = [], [], {}, 0
    while tried < len(pairs) and (name in NEED_ANSWER or time.monotonic() - began < _SECONDS_FOR_OWN_REWARD):
        batch = pairs[tried : tried + _ROWS_AT_ONCE]
        replies = [
            (one, [_reply(form, own), _reply(form, other), form % WRONG_REPLY]) for (one, own), (_, other) in batch
        ]
        for ((one, own), (_, other)), (of_own, of_other, of_wrong) in zip(batch, score(replies), strict=True):
            if of_own <= of_wrong:
                missed.append(f"{one.origin} ({own[:40]!r})")
            elif of_other >= of_own and own.strip() != other.strip():
                confused.append(f"{one.origin} ({own[:40]!r} and {other[:40]!r})")
            if of_own > of_wrong:
                marks[f"{one.origin} ({of_own:.3g})"] = of_own
        tried += len(batch)
    start = f"Of {tried} rows, the reward `{label}`"
    if missed:
        yield f"{start} gives {len(missed)} reference(s) no score: {some_of(missed, 5)}."
    if lower := [row for row, mark in marks.items() if mark < max(marks.values())]:
        yield f"{start} gives {len(lower)} reference(s) less than {max(marks.values()):.3g}: {some_of(lower, 5)}."
    if confused:
        yield f"{start} takes another row's reference for right in {len(confused)}: {some_of(confused, 5)}."
    if not (missed or lower or confused):
        yield f"{start} scores each reference, and not the next row's."


def _best_form(rows: list[tuple[Problem, str]], score: _Score) -> str | None:
    """By the first row on which any form tells its reference from a wrong reply."""
    for problem, reference in rows:
        scores = score([(problem, [_reply(form, reference), form % WRONG_REPLY]) for form in _FORMS])
        if telling := {form: right for form, (right, wrong) in zip(_FORMS, scores, strict=True) if right > wrong}:
            return max(telling, key=telling.__getitem__)
    return None


def _reply(form: str, reference: str) -> str:
    return reference if "\\boxed" in form and "\\boxed" in reference else form % reference


def _scores(
    inputs: Inputs, tokenizer: Tokenizer, scorer: Scorer, replies: list[tuple[Problem, list[str]]]
) -> list[list[float]]:
    """Unweighted. No score counts for less than any."""
    groups = [made_up_group(inputs, tokenizer, problem, texts) for problem, texts in replies]
    label = scorer.callers[replies[0][0].set][0].reward.label
    return [
        [-float("inf") if (part := score.parts[label]) is None else part for score in scores]
        for scores in scorer.score(groups, first_step(inputs)).scores
    ]
