"""What `check` refuses about the megatron backend."""

import dataclasses
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu.models.megatron import acceptance
from gpu.models.megatron.layout import outer_stages
from grpo.errors import BadInput
from grpo.planning.plan import Gpu, Hardware
from tests.support.models import save_tiny_model
from tests.support.needs import require_module
from tests.support.parts import plan_for

pytestmark = pytest.mark.slow


def check(folder, *settings, trained=()):
    require_module("megatron")
    plan = plan_for(folder, "trainer.backend=megatron", "cluster.kind=ray", *settings)
    acceptance.require_accepted(folder, plan, trained, is_worker=False)


def given_as(split, workers=1):
    return f"trainer={{workers: {workers}, megatron: {{{split}}}}}"


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (
            "gpt2",
            "seed=0",
            "is a gpt2, and none of llama, mistral, ministral, qwen2",
        ),
        ("llama", "cluster.kind=local", "computes only on GPUs"),
        ("llama", "trainer.optimizer_offload=true", "is for the fsdp backend"),
        ("llama", "trainer={backend: fsdp, megatron: {freeze_router: true}}", "but `backend` is fsdp"),
        ("llama", given_as("tensor_parallel: 2", 3), "`workers` must be a multiple of 2"),
        ("llama", given_as("tensor_parallel: 3", 3), "4 attention heads cannot be split 3 ways"),
        ("llama", given_as("tensor_parallel: 2, context_parallel: 4", 8), "heads cannot be split 8 ways"),
        ("llama", given_as("pipeline_parallel: 3", 3), "above the model's 2 layers"),
        ("llama", given_as("expert_parallel: 2", 2), "has no experts"),
        ("llama", given_as("freeze_router: true"), "has no experts"),
        ("llama", given_as("sequence_parallel: true"), "needs `tensor_parallel` above 1"),
        ("moe", given_as("expert_parallel: 2, pipeline_parallel: 2", 2), "must divide the 1 worker(s)"),
        ("moe", given_as("expert_parallel: 3", 3), "4 experts cannot be split 3 ways"),
        ("moe", given_as("tensor_parallel: 2, sequence_parallel: false", 2), "must be on to train experts"),
        ("recurrent", given_as("tensor_parallel: 4", 4), "2 Gated DeltaNet key heads"),
        ("llama", "generator={backend: megatron, workers: 1}", "is split as its trainer is"),
        ("llama", "generator={backend: megatron, colocated: false, tensor_parallel: 3}", "`generator.tensor_parallel`"),
        ("llama", given_as("gdn_kernel_backend: torch"), "has no Gated DeltaNet layers"),
        ("recurrent", given_as("gdn_kernel_backend: triton"), "does not know 'triton'. Input should be"),
        ("recurrent", given_as("gdn_kernel_backend: torch"), "need flash-linear-attention"),
        ("llama", given_as("overrides: {recompute_granularty: full}"), "Did you mean `recompute_granularity`?"),
        ("llama", given_as("overrides: {recompute_granularity: some}"), "does not know 'some'"),
        ("llama", given_as("overrides: {bias_dropout_fusion: 3}"), "does not know 3"),
        ("llama", given_as("overrides: {recompute_granularity: full}"), "megatron-core refuses these settings"),
        ("llama", given_as("overrides: {recompute_num_layers: 1}"), "does nothing without"),
        ("llama", given_as("overrides: {batch_p2p_comm: false}"), "does nothing without"),
        ("llama", given_as("overrides: {tensor_model_parallel_size: 2}"), "has a setting of its own"),
        ("llama", given_as("overrides: {hidden_dropout: 0.1}"), "depend on chance"),
        ("llama", given_as("overrides: {num_layers: 1}"), "comes from the model's config.json"),
        ("llama", given_as("overrides: {gdn_pre_gated_delta_rule_fusion: true}"), "which the model lacks"),
        ("llama", given_as("overrides: {moe_router_dtype: fp32}"), "which the model lacks"),
        ("llama", given_as("overrides: {attention_backend: flash}"), "would do nothing"),
        ("qwen3", given_as("overrides: {test_mode: true}"), "would do nothing"),
        ("moe", given_as("overrides: {recompute_granularity: selective, recompute_modules: [mlp]}"), "has no mlp"),
        ("moe", given_as("overrides: {moe_grouped_gemm: true}"), "Transformer Engine"),
        ("moe", given_as("overrides: {moe_aux_loss_coeff: 0.01}"), "depend on chance"),
        (
            "llama",
            "trainer={activation_checkpointing: true, megatron: {overrides: {recompute_granularity: selective}}}",
            "clashes with `activation_checkpointing`",
        ),
    ],
)
def test_what_cannot_work_or_would_do_nothing_is_refused(tiny, monkeypatch, kind, setting, message):
    require_module("megatron")
    monkeypatch.setattr("megatron.core.ssm.gated_delta_net.common.HAVE_FLA", False)
    with pytest.raises(BadInput, match=re.escape(message)):
        check(tiny(kind), setting)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "has biases"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "has dynamic rope scaling"),
    ],
)
def test_a_variant_that_megatron_would_compute_differently_is_refused(tmp_path, changes, message):
    with pytest.raises(BadInput, match=f"{message}.*fsdp"):
        check(save_tiny_model("qwen3", tmp_path, **changes))


def test_tensors_that_no_rule_knows_are_refused(tiny):
    check(tiny("moe"), trained=["model.norm.weight"])
    with pytest.raises(BadInput, match=r"unusual names \(model.layers.0.mlp.experts.all_in_one\)"):
        check(tiny("moe"), trained=["model.norm.weight", "model.layers.0.mlp.experts.all_in_one"])


def test_gdn_kernels_need_their_library_and_a_version_that_knows_the_setting(tiny, monkeypatch):
    require_module("megatron")
    monkeypatch.setattr("megatron.core.ssm.gated_delta_net.common.HAVE_FLA", True)
    monkeypatch.setattr("megatron.core.ssm.gated_delta_net.gdn.HAVE_TE_GDN", False)
    check(tiny("recurrent"), given_as("gdn_kernel_backend: torch"))
    with pytest.raises(BadInput, match="Transformer Engine"):
        check(tiny("recurrent"), given_as("gdn_kernel_backend: transformer_engine"))
    older = dataclasses.make_dataclass("TransformerConfig", ["num_layers"])
    monkeypatch.setattr("gpu.models.megatron.config.TransformerConfig", older)
    with pytest.raises(BadInput, match="gdn_kernel_backend`: the installed megatron-core has no such field"):
        check(tiny("recurrent"), given_as("gdn_kernel_backend: torch"))


@given(st.integers(2, 16), st.integers(0, 120))
def test_every_stage_gets_layers_and_those_between_get_equally_many(stages, more):
    first, last = outer_stages(stages + more, stages)
    between = stages + more - first - last
    assert first >= last >= 1
    assert (between >= stages - 2 and between % (stages - 2) == 0) if stages > 2 else between == 0
    assert outer_stages(94, 4) == (23, 23)


def test_a_cache_that_cannot_fit_is_refused(tiny):
    settings = ("trainer.backend=megatron", "generator.backend=megatron", "cluster.kind=ray")
    plan, card = plan_for(tiny(), *settings), Hardware(1, Gpu("card", 2 * 10**9 + 10**7, 2 * 10**9 + 10**7), True, True)
    with pytest.raises(BadInput, match=r"Lower `generator\.max_batch`"):
        plan_for(tiny(), *settings, longest_prompt=1000).on(card)
    assert dataclasses.replace(plan, longest_sequence=30).on(card).hardware == card


def test_the_memory_estimate_knows_that_data_parallel_ranks_share_only_the_optimizer(tiny):
    def gradient(*settings):
        plan = plan_for(tiny("moe"), "trainer.backend=megatron", *settings)
        return plan.workload.memory(plan.fit).gradient

    assert gradient() == gradient("trainer.workers=2") == 2 * gradient(given_as("pipeline_parallel: 2", 2))
    assert gradient() > gradient(given_as("expert_parallel: 2", 2)) > gradient() / 2
