"""Asks the libraries about hardware, model, prompts and rewards. `gpu.preflight.preflight` runs it in a subprocess."""

import os
import pickle
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from checkpoints.inputs import Inputs, Survey
from checkpoints.model_files import has_weights
from checkpoints.tensor_names import tensors_in_use
from gpu.environments.pool import EnvironmentPool
from gpu.machine.driver import require_usable_cards
from gpu.machine.hardware import find_hardware, require_usable_cuda
from gpu.models.megatron import acceptance
from gpu.preflight.method_trial import try_method
from gpu.preflight.model_survey import survey_model
from gpu.preflight.prompt_survey import examine_prompts
from gpu.preflight.rehearsal import try_agent, try_environment
from gpu.preflight.teacher_survey import survey_teacher
from gpu.scorers.pool import RunnerLost
from gpu.scorers.reward_proof import prove_rewards
from gpu.scorers.scorer import Scorer
from gpu.scorers.trials import WRONG_REPLY, try_rewards
from grpo.config.recipe import Recipe
from grpo.data.data_set import DataSet
from grpo.data.demonstrations import turns_of
from grpo.data.problems import Problem, SetId
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput, PermanentError, RewardFailed
from grpo.planning.architecture import Architecture
from grpo.planning.plan import make_plan, prompt_limit


def survey(inputs: Inputs) -> Survey:
    with tempfile.TemporaryDirectory(prefix="grpoflow-model-") as scratch:
        return _survey(inputs, Path(scratch))


def _survey(inputs: Inputs, scratch: Path) -> Survey:
    recipe = inputs.recipe
    if recipe.cluster.is_local and recipe.cluster.device != "cpu":
        require_usable_cards()  # Before the plan, which would take such a machine for one without a GPU.
    model = survey_model(inputs.model, recipe, scratch, has_images=inputs.data.has_images)
    folder, architecture, tokenizer = model.folder, model.architecture, _tokenizer(inputs, model.folder)
    with closing(EnvironmentPool(inputs.turn_code, recipe.turns)) as environments:

        def tokenizer_of(data_set: SetId) -> Tokenizer:
            return tokenizer.with_tools(environments.schemas.get(data_set, {}))

        rehearsed = [
            _first_problem(inputs, data, environments, tokenizer_of(data.id), architecture)
            for data in inputs.distinct_sets
        ]
    if not all(len(tokenizer_of(first.set).encode(first)) for first, _ in rehearsed):
        raise BadInput(f"`model.name`: {inputs.model.name} has no tokenizer files.")
    teacher = survey_teacher(inputs, folder, scratch / "teacher")
    try:
        with closing(Scorer(inputs.rewards, 1)) as scorer:
            examined = examine_prompts(inputs, architecture, tokenizer_of, scorer.callers)
            trials, failures = try_rewards(inputs, scorer, tokenizer) if inputs.is_rehearsal else ([], [])
    except (RunnerLost, RewardFailed) as error:
        raise BadInput(str(error)) from None
    failures += prove_rewards(inputs, scorer.callers, tokenizer) if inputs.is_rehearsal else []
    longest = {
        is_given: max(
            (found.longest for split, found in examined.items() if recipe.has_given_replies(split) == is_given),
            default=0,
        )
        for is_given in (False, True)
    }
    plan = make_plan(
        *(recipe, find_hardware(), architecture, longest[False], len(inputs.data.eval)),
        longest_conversation=longest[True],
        teacher=teacher.architecture if teacher else None,
    )
    plan = replace(plan, method_code=inputs.method_code)
    if recipe.cluster.is_local and plan.device == "cuda":
        require_usable_cuda(plan.request.slots)
    if plan.generator == "vllm" and plan.engines and plan.hardware.has_vllm:
        from gpu.generators.vllm_settings import require_accepted

        require_accepted(folder, plan)
    if "megatron" in (recipe.trainer.backend, plan.generator):
        trained = tensors_in_use(folder, text_alone=architecture.trains_on_text_alone) if has_weights(folder) else ()
        acceptance.require_accepted(folder, plan, trained, is_worker=False)
    try_method(inputs.method_code, recipe)  # Last, as it puts the user's folder on this process's path.
    return Survey(
        plan,
        examined,
        {first.set: _shown(first, tokenizer_of(first.set), recipe) for first, _ in rehearsed},
        trials,
        [warning for _, warnings in rehearsed for warning in warnings] + failures,
        tool_format=next(filter(None, (tokenizer_of(one).chat.native_format for one in environments.schemas)), None),
        tools=environments.schemas,
        teacher_config_changes=teacher.config_changes if teacher else {},
        uses_chat_template=tokenizer.has_chat_template,
        stop_tokens=tokenizer.stop_tokens,
        config_changes=model.config_changes,
        model_warnings=[*model.warnings, *tokenizer.vocabulary.warnings],
    )


def _first_problem(
    inputs: Inputs, data: DataSet, environments: EnvironmentPool, tokenizer: Tokenizer, architecture: Architecture
) -> tuple[Problem, list[str]]:
    """As the model would get it, with the warnings of a rehearsal."""
    recipe, first, code = inputs.recipe, data[0], inputs.turn_code.of(data.id)
    if code.environment:
        tokenizer.encode_observations([{"role": "user", "content": WRONG_REPLY}], after_stop=True)
    if not (code.environment and inputs.is_rehearsal):
        return first, []
    if code.is_agent:
        return try_agent(environments, tokenizer, first, recipe, prompt_limit(recipe, architecture))
    opening = tokenizer.as_observation(try_environment(environments, first), recipe.turns.max_observation_tokens)
    return first.followed_by(opening), []


def _shown(first: Problem, tokenizer: Tokenizer, recipe: Recipe) -> str:
    if not recipe.has_given_replies(first.set.split):
        return tokenizer.render(first)
    _, prompt, reply = turns_of(first, tokenizer)[0]
    return f"{prompt}[trained: {reply}]"


def _tokenizer(inputs: Inputs, folder: Path) -> Tokenizer:
    try:
        return Tokenizer(folder, inputs.recipe.data)
    except BadInput:
        raise
    except Exception as error:  # transformers has no one class for files that it cannot use.
        raise BadInput(f"`model.name`: the tokenizer of {inputs.model.name} cannot be loaded: {error}") from None


if __name__ == "__main__":
    request, answer = Path(sys.argv[1]), Path(sys.argv[2])
    result: Survey | PermanentError
    try:
        result = survey(pickle.loads(request.read_bytes()))
    except PermanentError as fault:
        result = fault
    answer.write_bytes(pickle.dumps(result))
    os._exit(0)  # The user's reward file may have started threads that never end.
