"""What grpoflow takes from other libraries beyond their documented interfaces. A failure names the file to mend."""

import inspect
import pkgutil

import pytest

from tests.support.needs import REPOSITORY, require_module

# By the file that uses them: names, with the parameters that are passed by name or relied on.
INTERNALS = {
    "checkpoints/weight_conversion.py": [
        "transformers.conversion_mapping:get_model_conversion_mapping",
        "transformers.core_model_loading:rename_source_key weight_renamings weight_converters meta_state_dict",
        "transformers.core_model_loading:revert_weight_conversion",
        "transformers:PreTrainedModel._get_dtype_plan",
    ],
    "gpu/models/delta_net.py": [
        f"transformers.models.{family}.modeling_{family}:{function}"
        for family in ("qwen3_next", "qwen3_5", "qwen3_5_moe")
        for function in ("causal_conv1d_fn", "torch_chunk_gated_delta_rule")
    ],
    "gpu/models/windows.py": ["transformers.masking_utils:sdpa_mask local_size"],
    "gpu/models/token_mixing.py": [
        "transformers.masking_utils:sdpa_mask use_vmap",
        "torch._subclasses.fake_tensor:FakeTensorMode allow_non_fake_inputs",
    ],
    "gpu/models/megatron/delta_net.py": [
        f"megatron.core.ssm.gated_delta_net.gdn:GatedDeltaNet.{method}"
        for method in (
            "forward_pre_attn_and_core_attn packed_seq_params",
            "pre_gated_delta_rule",
            "_fused_streamed_pre_gated_delta_rule",
            "_apply_gated_norm",
        )
    ],
    "gpu/models/megatron/routers.py": ["megatron.core.transformer.moe.router_replay:RouterReplay.get_replay_topk"],
    "gpu/generators/vllm_generator.py": [
        "vllm.v1.executor.uniproc_executor:UniProcExecutor._distributed_args",
        "vllm.model_executor.model_loader.reload:initialize_layerwise_reload",
        "vllm.model_executor.model_loader.reload:finalize_layerwise_reload",
    ],
    "gpu/generators/vllm_sampling.py": [
        "vllm.v1.engine:EngineCoreOutput.routed_experts",
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
        "vllm.v1.engine.core_client:InprocClient.abort_requests",
        "vllm.v1.core.sched.scheduler:Scheduler.has_requests",
    ],
    "gpu/generators/vllm_environment.py": ["vllm.utils.flashinfer:has_flashinfer"],
}


@pytest.mark.slow
@pytest.mark.parametrize("file", INTERNALS)
def test_the_library_still_has_what_the_file_uses(file):
    for use in INTERNALS[file]:
        name, *parameters = use.split()
        require_module(name.partition(":")[0].partition(".")[0])
        assert any(
            word in (REPOSITORY / file).read_text() for word in (name.replace(":", ".").split(".")[-1], *parameters)
        )
        found = pkgutil.resolve_name(name)
        assert not parameters or set(parameters) <= inspect.signature(found).parameters.keys(), name
