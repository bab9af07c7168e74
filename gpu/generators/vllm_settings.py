"""The arguments of the vLLM engine: grpoflow's own, and the recipe's checked against the installed vLLM."""

import dataclasses
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from vllm import config as vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from checkpoints.model_config import read_config
from gpu.generators.vllm_configs import bridging_arguments
from gpu.generators.vllm_environment import prepare_process
from grpo.errors import BadInput, suggestion
from grpo.planning.plan import Plan

_RESERVED = {
    "`model.name` and `model.revision` decide it": (
        "model tokenizer revision tokenizer_revision hf_config_path hf_overrides hf_token trust_remote_code "
        "load_format runner convert skip_tokenizer_init"
    ),
    "`model.dtype` decides it": "dtype",
    "the data and `data.processor_args` decide it": (
        "mm_processor_kwargs mm_processor_cache_gb limit_mm_per_prompt language_model_only"
    ),
    "`rollout.router_replay` decides it": "enable_return_routed_experts",
    "`seed` decides it": "seed",
    "`generator.max_batch` decides it": "max_num_seqs",
    "`data.max_prompt_tokens` and `rollout.max_new_tokens` decide it": "max_model_len",
    "the trainer must be able to compute the distribution that is sampled from": (
        "logprobs_mode max_logprobs generation_config override_generation_config logits_processors "
        "speculative_config spec_method spec_model spec_tokens"
    ),
    "the refit depends on it": "enable_sleep_mode quantization quantization_config enable_lora weight_transfer_config",
    "`generator.workers` and `generator.tensor_parallel` decide where engines run": (
        "tensor_parallel_size pipeline_parallel_size data_parallel_size distributed_executor_backend "
        "prefill_context_parallel_size nnodes disable_custom_all_reduce"
    ),
}
# vLLM builds these from dicts, and drops the keys that it does not know without a word.
_NESTED = {
    "compilation_config": vllm_config.CompilationConfig,
    "attention_config": vllm_config.AttentionConfig,
    "profiler_config": vllm_config.ProfilerConfig,
    "structured_outputs_config": vllm_config.StructuredOutputsConfig,
}


def engine_arguments(model_folder: Path, plan: Plan) -> dict[str, Any]:
    ours = {
        "model": str(model_folder),
        "dtype": plan.dtype,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",  # The default leaves out the temperature.
        "max_model_len": plan.longest_sequence,
        "max_num_seqs": plan.recipe.generator.max_batch,
        "enable_sleep_mode": plan.device == "cuda" and plan.request.colocated,
        "enable_return_routed_experts": plan.recipe.rollout.router_replay,
    }
    ours |= bridging_arguments(model_folder)
    if plan.architecture.is_wrapped and plan.architecture.trains_on_text_alone:
        ours |= {"language_model_only": True}
    elif plan.architecture.sees_images:
        ours |= {"skip_tokenizer_init": False, "mm_processor_kwargs": _sizing_images(model_folder, plan)}
        ours |= {"mm_processor_cache_gb": 0, "limit_mm_per_prompt": {"video": 0}}
    if (ranks := plan.recipe.generator.tensor_parallel) > 1:
        # vLLM's own all-reduce needs to see its neighbours' GPUs.
        ours |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}
        ours |= {"disable_custom_all_reduce": True}
    if plan.engine_memory_share:
        ours |= {"gpu_memory_utilization": plan.engine_memory_share}
    given = {name: _checked(name, value) for name, value in plan.recipe.generator.vllm.items()}
    return ours | (_with_default_kernels(given) if plan.device == "cuda" else given)


def _with_default_kernels(given: dict[str, Any]) -> dict[str, Any]:
    # Triton's MoE weights can be refit in place. For Gated DeltaNet, vLLM picks FlashInfer even if it is missing.
    arguments = {"moe_backend": "triton", "compilation_config": vllm_config.CompilationConfig()} | given
    if "gdn_prefill_backend" not in (given.get("additional_config") or ()):
        arguments.setdefault("gdn_prefill_backend", "triton")
    passes = arguments["compilation_config"].pass_config
    passes.fuse_allreduce_rms = bool(passes.fuse_allreduce_rms)  # Unless asked for: it maps the other ranks' GPUs.
    return arguments


def _sizing_images(model_folder: Path, plan: Plan) -> dict[str, Any]:
    """Arguments for vLLM's image processor, which only makes the dummy images for memory profiling."""
    config = read_config(model_folder)
    given = plan.recipe.data.processor_args
    if config.model_type != "idefics3":
        return given
    # vLLM counts zero tiles for an image of a single tile, and then fails to start.
    return given | {"do_image_splitting": True, "size": {"longest_edge": 2 * config.vision_config.image_size}}


def require_accepted(model_folder: Path, plan: Plan) -> None:
    """Has vLLM build its whole configuration, which loads no weights."""
    arguments = engine_arguments(model_folder, plan)
    if current_platform.device_type != plan.device:
        if not plan.recipe.cluster.is_local:  # The remaining checks happen when the workers start.
            return
        raise BadInput(
            f"The installed vLLM does not run on this machine's {plan.device}. Set `generator.backend=torch`."
        )
    prepare_process(plan)
    try:
        EngineArgs(**arguments).create_engine_config()
    except Exception as error:  # vLLM refuses with assertions, pydantic errors and its own.
        given = ", ".join(f"{name}={value!r}" for name, value in plan.recipe.generator.vllm.items())
        what = f"`generator.vllm` ({given})" if given else "this model; `generator.backend=torch` takes any"
        raise BadInput(f"vLLM refuses {what}: {str(error)[:600]}") from None


def _checked(name: str, value: Any) -> Any:
    key = f"generator.vllm.{name}"
    for reason, names in _RESERVED.items():
        if name in names.split():
            raise BadInput(f"`{key}` cannot be set, because {reason}.")
    fields = _fields(EngineArgs)
    if name not in fields:
        raise BadInput(f"`{key}` is no argument of the installed vLLM.{suggestion(name, fields)}")
    annotation: Any = fields[name].type
    if _is_plain(annotation):  # vLLM checks only some, and would take the text "no" for true.
        try:
            TypeAdapter(annotation).validate_python(value, strict=True)
        except ValidationError as error:
            raise BadInput(f"`{key}` {error.errors()[0]['msg'].removeprefix('Input ')}, and not {value!r}.") from None
    if name == "kernel_config" and isinstance(value, dict) and "moe_backend" in value:
        raise BadInput(f"Write `{key}.moe_backend` as `generator.vllm.moe_backend`.")
    if name not in _NESTED:
        return value
    if not isinstance(value, dict):
        raise BadInput(f"`{key}` should be a mapping of its settings, and not {value!r}.")
    for inner in value.keys() - _fields(_NESTED[name]).keys():
        raise BadInput(f"`{key}.{inner}` is unknown to the installed vLLM.{suggestion(inner, _fields(_NESTED[name]))}")
    try:
        return _NESTED[name](**value)
    except ValueError as error:
        raise BadInput(f"vLLM refuses `{key}`: {error}") from None


def _is_plain(annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return all(map(_is_plain, get_args(annotation)))
    return get_origin(annotation) is Literal or annotation in (bool, int, float, str, NoneType)


def _fields(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(settings) if field.init}
