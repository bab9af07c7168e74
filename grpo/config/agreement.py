"""Refuses settings of a recipe that contradict each other across its sections."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from grpo.config.settings import refuse_clashes
from grpo.data.sets import ResolvedSet
from grpo.errors import some_of

if TYPE_CHECKING:
    from grpo.config.recipe import Recipe

Clashes = Mapping[str, object]
"""Each message, with whether its fault is there."""


def require_agreement(recipe: "Recipe") -> None:
    for data_set in recipe.sets:
        where = f"in the set `{data_set.id.name}`, " if data_set.id.name else ""
        refuse_clashes({where + message: found for message, found in _of_a_set(recipe, data_set).items()})
    for clashes in (_of_the_schedule, _of_the_method, _of_turns, _of_results):
        refuse_clashes(clashes(recipe))


def _of_a_set(recipe: "Recipe", one: ResolvedSet) -> Clashes:
    names, labels = [reward.name for reward in one.rewards], ["mean", "std", *(r.label for r in one.rewards)]
    twice = next((label for label in labels if labels.count(label) > 1), None)
    trains, is_supervised = one.id.split == "train", recipe.algorithm.is_supervised
    may_lack_rewards = (is_supervised or recipe.teacher or not recipe.steps) if trains else recipe.evaluates_by_loss
    needs_marks = "`data.rest_solved`" if trains else "`evaluate.pass_at`"
    return {
        "`rewards` is required": not (names or may_lack_rewards),
        f"two metrics would be called reward/{twice}; set `metric` on one": twice,
        f"{needs_marks} must know which reward says that a completion is right. Give that one a `pass_mark`": (
            (recipe.data.rest_solved if trains else recipe.evaluate.pass_at) and not one.pass_marks
        ),
        "`algorithm.spread_of` is none of the rewards' names": (
            trains and recipe.algorithm.spread_of not in (None, *labels[2:])
        ),
        "an `agent` brings its own tools and environment, so it goes with neither `tools` nor `environment`": (
            recipe.agent and (one.tools or one.environment)
        ),
        "an `agent` writes its own messages, so put `data.system_prompt` there": (
            recipe.agent and one.reading["system_prompt"]
        ),
        "the reward `agent` needs an `agent`": not recipe.agent and "agent" in names,
        "the reward `environment` needs an `environment`": not one.environment and "environment" in names,
        "two `tools` have one name": len({tool.rpartition(":")[2] for tool in one.tools}) < len(one.tools),
        "`tools` need `turns.max` of 2 or more, for the model to see a result": one.tools and recipe.turns.max < 2,
        "`completion_column` is for `algorithm.name: sft`": one.reading["completion_column"] and not is_supervised,
    }


def _of_the_schedule(recipe: "Recipe") -> Clashes:
    rollout, generator, steps = recipe.rollout, recipe.generator, recipe.steps
    return {
        "`data.train` is required": steps and not recipe.data.train,
        "with `steps: 0` a run only evaluates, which needs `data.eval`": not (steps or recipe.data.has_eval),
        "an evaluation without training needs `rewards`": not steps and recipe.evaluates_by_loss,
        "an evaluation without training is of `model.name`. Name the checkpoint there, and set `branch_from=null`": (
            not steps and recipe.branch_from
        ),
        "`algorithm.updates` is above `rollout.prompts`, and each update needs a group": (
            recipe.algorithm.updates > rollout.prompts
        ),
        "`rollout.staleness` needs `generator.colocated: false` or `rollout.partial: true`": (
            rollout.staleness and generator.colocated and not rollout.partial
        ),
        "`rollout.partial` needs `rollout.staleness` of 1 or more, as a paused completion gets older": (
            rollout.partial and not rollout.staleness
        ),
        "`rollout.staleness` does not go with dynamic sampling. Set `algorithm.rounds: 1`": (
            rollout.staleness and recipe.algorithm.method.rounds > 1
        ),
        "`generator.wake` is for a colocated generator, as only that one sleeps": (
            generator.wake != "staged" and not generator.colocated
        ),
        "a gate in `stop_if` needs more than `steps`": steps and any(g.steps_needed > steps for g in recipe.stop_if),
        "`skip_steps` names a step past `steps`": steps and any(step > steps for step in recipe.skip_steps),
        "`generator.max_batch` is below `rollout.group`": generator.max_batch < rollout.group,
        "`generator.max_batch` is below `evaluate.samples`": generator.max_batch < recipe.evaluate.samples,
    }


def _of_the_method(recipe: "Recipe") -> Clashes:
    algorithm, teacher = recipe.algorithm, recipe.teacher
    has_rewards = any(one.rewards for one in recipe.sets_of("train"))
    of_sampling = recipe.rollout.first_changed("temperature", "top_p", "top_k", "staleness", "router_replay")
    of_a_generator = recipe.generator.first_changed("colocated", "workers", "tensor_parallel")
    of_a_teacher = algorithm.first_changed("reward_weight", "teacher_weight")
    return {
        "`algorithm.name: distill` needs a `teacher`": algorithm.name == "distill" and not teacher,
        f"`algorithm.{of_a_teacher}` needs a `teacher`": of_a_teacher and not teacher,
        "`rollout.group` must be 2 or more, as a completion's reward is compared with the others' in its group": (
            recipe.rollout.group < 2 and has_rewards and algorithm.reward_weight and not algorithm.advantage
        ),
        "dynamic sampling and `algorithm.advantage` need `rewards`": (
            (algorithm.method.rounds > 1 or algorithm.advantage) and recipe.steps and not has_rewards
        ),
        f"`sft` samples nothing to train on, so `rollout.{of_sampling}` has no use": (
            algorithm.is_supervised and of_sampling
        ),
        "`sft` trains on given replies, so it goes with no `teacher`, `agent` or `environment`": (
            algorithm.is_supervised and (teacher or recipe.agent or any(s.environment for s in recipe.sets_of("train")))
        ),
        f"this run has no generator, so `generator.{of_a_generator}` has no use": (
            of_a_generator and not recipe.needs_generator
        ),
        "`algorithm.advantage` has no use with `algorithm.reward_weight: 0`": (
            algorithm.advantage and not algorithm.reward_weight
        ),
        "`model.lora` needs `trainer.backend: fsdp`": recipe.model.lora and recipe.trainer.backend != "fsdp",
    }


def _of_turns(recipe: "Recipe") -> Clashes:
    turns, agent = recipe.turns, recipe.agent
    return {
        "`turns` has settings, but there are no `tools`, no `environment` and no `agent`": (
            turns != type(turns)() and not recipe.has_turns
        ),
        "an `agent` does not go with `rollout.router_replay`": agent and recipe.rollout.router_replay,
        "an `agent` cuts its own observations, so remove `turns.max_observation_tokens`": (
            agent and turns.first_changed("max_observation_tokens")
        ),
    }


def _of_results(recipe: "Recipe") -> Clashes:
    publish, evaluate, has_eval = recipe.publish, recipe.evaluate, recipe.data.has_eval
    of_sampling = evaluate.first_changed("temperature", "pass_at", *["max_new_tokens"] * recipe.algorithm.is_supervised)
    known, metric = _evaluation_keys(recipe), publish.metric or ""
    is_a_detail = "/reward/" in (parent := metric.rpartition("/")[0]) and parent in known
    return {
        "`evaluate` has settings, but there is no `data.eval` or `data.holdout`": (
            not has_eval and evaluate != type(evaluate)(every=evaluate.every)
        ),
        f"without `rewards`, the evaluation measures the loss, so `evaluate.{of_sampling}` has no use": (
            recipe.evaluates_by_loss and of_sampling
        ),
        "`publish.checkpoint: best` needs `data.eval`": publish.checkpoint == "best" and not has_eval,
        f"`publish.metric` is none of this run's evaluation metrics, which are: {some_of(known, 20) or 'none'}": (
            metric and metric not in known and not is_a_detail
        ),
        "`publish.adapter` needs `model.lora`": publish.adapter and not recipe.model.lora,
        "`publish.to` is set, but `publish.enabled` is false": bool(publish.to) and not publish.enabled,
        "`checkpoint.drop_after_publish` needs `publish.enabled`": (
            recipe.checkpoint.drop_after_publish and not publish.enabled
        ),
    }


def _evaluation_keys(recipe: "Recipe") -> list[str]:
    """The metrics by which one checkpoint can be better than another."""
    evaluate, keys = recipe.evaluate, []
    for one in recipe.sets_of("eval"):
        own = [
            "reward",
            *(f"reward/{reward.label}" for reward in one.rewards),
            *(f"pass@{k}" for k in evaluate.pass_at),
        ]
        own += [f"maj@{evaluate.samples}"] * (evaluate.samples > 1 and bool(one.pass_marks))
        own = ["loss"] if recipe.evaluates_by_loss else own
        keys += [f"{start}/{key}" for start in ("eval", *[f"eval/{one.id.name}"] * bool(one.id.name)) for key in own]
    return list(dict.fromkeys(keys))
