"""Asks the libraries about hardware, model, prompts and rewards. `gpu.preflight.preflight` runs it in a subprocess."""

import os
import pickle
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from checkpoints.inputs import Inputs, Survey
from checkpoints.model_files import has_weights
from checkpoints.tensor_names import tensors_in_use
from gpu.environments.pool import EnvironmentPool
from gpu.machine.driver import require_usable_cards
from gpu.machine.hardware import find_hardware, require_usable_cuda
from gpu.models.megatron import acceptance
from gpu.preflight.model_survey import survey_model
from gpu.preflight.rehearsal import try_agent, try_environment
from gpu.scorers.pool import RunnerLost
from gpu.scorers.reward_proof import prove_rewards
from gpu.scorers.scorer import Scorer
from gpu.scorers.trials import WRONG_REPLY, try_rewards
from grpo.algorithm.seeding import problem_order
from grpo.data.files import require_plain_number
from grpo.data.lengths import Examined, PromptMeasurer, examine
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput, PermanentError, RewardFailed
from grpo.planning.plan import make_plan, prompt_limit
from grpo.rewards.row_tests import require_names_in
from grpo.turns.calls import Schemas


def survey(inputs: Inputs) -> Survey:
    with tempfile.TemporaryDirectory(prefix="grpoflow-model-") as scratch:
        return _survey(inputs, Path(scratch))


def _survey(inputs: Inputs, scratch: Path) -> Survey:
    recipe, first = inputs.recipe, inputs.data.train[0]
    if recipe.cluster.is_local and recipe.cluster.device != "cpu":
        require_usable_cards()  # Before the plan, which would take such a machine for one without a GPU.
    model = survey_model(inputs.model, recipe, scratch, has_images=inputs.data.has_images)
    folder, architecture, of_agent = model.folder, model.architecture, list[str]()
    with closing(EnvironmentPool(inputs.environment_code, recipe.turns)) as environments:
        tokenizer = _tokenizer(inputs, folder, environments.schemas)
        if environments.has_agent and inputs.is_rehearsal:
            first, of_agent = try_agent(environments, tokenizer, first, recipe, prompt_limit(recipe, architecture))
        elif environments.has_environment and inputs.is_rehearsal:
            first = first.followed_by(
                tokenizer.as_observation(try_environment(environments, first), recipe.turns.max_observation_tokens)
            )
    if recipe.played:
        tokenizer.encode_observations([{"role": "user", "content": WRONG_REPLY}], after_stop=True)
    if not len(tokenizer.encode(first)):
        raise BadInput(f"`model.name`: {inputs.model.name} has no tokenizer files.")
    try:
        with closing(Scorer(inputs.rewards, 1)) as scorer:
            examined = _examine_prompts(inputs, PromptMeasurer(tokenizer, prompt_limit(recipe, architecture)), scorer)
            trials, failures = try_rewards(inputs, scorer, tokenizer) if inputs.is_rehearsal else ([], [])
    except (RunnerLost, RewardFailed) as error:
        raise BadInput(str(error)) from None
    failures += prove_rewards(inputs, scorer.callers, tokenizer) if inputs.is_rehearsal else []
    longest = max(found.longest for found in examined.values())
    plan = make_plan(recipe, find_hardware(), architecture, longest, len(inputs.data.eval or ()))
    if recipe.cluster.is_local and plan.device == "cuda":
        require_usable_cuda(plan.request.slots)
    if plan.generator == "vllm" and plan.hardware.has_vllm:
        from gpu.generators.vllm_settings import require_accepted

        require_accepted(folder, plan)
    if "megatron" in (recipe.trainer.backend, plan.generator):
        trained = tensors_in_use(folder, text_alone=architecture.trains_on_text_alone) if has_weights(folder) else ()
        acceptance.require_accepted(folder, plan, trained, is_worker=False)
    return Survey(
        plan,
        examined,
        tokenizer.render(first),
        trials,
        of_agent + failures,
        tool_format=tokenizer.chat.native_format,
        uses_chat_template=tokenizer.has_chat_template,
        stop_tokens=tokenizer.stop_tokens,
        config_changes=model.config_changes,
        model_warnings=[*model.warnings, *tokenizer.vocabulary.warnings],
    )


def _tokenizer(inputs: Inputs, folder: Path, tools: Schemas) -> Tokenizer:
    try:
        return Tokenizer(folder, inputs.recipe.data, tools)
    except BadInput:
        raise
    except Exception as error:  # transformers has no one class for files that it cannot use.
        raise BadInput(f"`model.name`: the tokenizer of {inputs.model.name} cannot be loaded: {error}") from None


def _examine_prompts(inputs: Inputs, measurer: PromptMeasurer, scorer: Scorer) -> dict[str, Examined]:
    def check(problem: Problem) -> None:
        for caller in scorer.callers:
            caller.check(problem)
            if caller.reward.name == "math" and inputs.recipe.data.strict:
                require_plain_number(problem)
            if caller.reward.name == "code" and inputs.recipe.data.strict and not inputs.recipe.played:
                require_names_in(problem, caller.reward.args.get("column"))

    recipe, train, held_out = inputs.recipe, inputs.data.train, inputs.data.eval
    orders = (problem_order(recipe.seed, at, 0, len(train)) for at in range(recipe.algorithm.method.rounds))
    found = {"train": examine(train, orders, recipe.steps * recipe.rollout.prompts, measurer, check)}
    if held_out:
        found["eval"] = examine(held_out, [np.arange(len(held_out))], len(held_out), measurer, check)
    for split, examined in found.items():
        if len(examined.too_long) == examined.count:
            raise BadInput(
                f"`data.{split}`: every prompt is longer than the {measurer.limit} tokens that there is room for."
            )
    return found


if __name__ == "__main__":
    request, answer = Path(sys.argv[1]), Path(sys.argv[2])
    result: Survey | PermanentError
    try:
        result = survey(pickle.loads(request.read_bytes()))
    except PermanentError as fault:
        result = fault
    answer.write_bytes(pickle.dumps(result))
    os._exit(0)  # The user's reward file may have started threads that never end.
