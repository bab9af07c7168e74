"""The `vllm` backend. The engine runs inside this process, so a refit writes straight into its parameters."""

import itertools
import os
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from vllm import LLM
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from checkpoints.tensor_files import SafetensorsFolder
from gpu.generators.protocol import Stream
from gpu.generators.vllm_environment import prepare_process, skip_router_warmup
from gpu.generators.vllm_sampling import VllmStream
from gpu.generators.vllm_settings import engine_arguments
from gpu.workers.ranks import Ranks
from grpo.algorithm.rollouts import Sampling
from grpo.errors import RefitFailed, some_of
from grpo.planning.plan import Plan

_LARGEST_CONSTANT = 2**16


class _PortlessExecutor(UniProcExecutor):
    """Uses a file store. vLLM's default opens a TCP store on all interfaces, on a port that another run may take."""

    def _distributed_args(self) -> tuple[str, int, int]:
        _, rank, local_rank = super()._distributed_args()
        self._rendezvous = tempfile.TemporaryDirectory(prefix="grpoflow-vllm-", dir=os.environ.get("RAY_TMPDIR"))
        return f"file://{self._rendezvous.name}/store", rank, local_rank


class VllmGenerator:
    def __init__(self, model_folder: Path, plan: Plan, trained: Collection[str], ranks: Ranks) -> None:
        prepare_process(plan)
        if plan.device == "cuda":
            skip_router_warmup()
        arguments = engine_arguments(model_folder, plan)
        if ranks.size > 1:  # Each rank runs the whole engine on its share of the model, and sees only its own GPU.
            os.environ |= {"RANK": str(ranks.rank), "LOCAL_RANK": "0"}
        self._llm = LLM(**{"distributed_executor_backend": _PortlessExecutor} | arguments)
        (self._model,) = self._llm.collective_rpc("get_model")
        if plan.recipe.rollout.temperature != 1:
            # vLLM's V2 runner applies the temperature in the logits' dtype. The trainer and the V1 runner use fp32.
            for module in self._model.modules():
                if isinstance(module, LogitsProcessor):
                    module.register_forward_hook(lambda _module, _inputs, logits: logits.float())
        self._files = SafetensorsFolder(model_folder)
        self._untrained = sorted(self._files.described.keys() - set(trained))
        self._renames = plan.architecture.is_wrapped and hasattr(self._model, "hf_to_vllm_mapper")
        self._is_on_cpu, self._expert_layers = plan.device == "cpu", plan.architecture.expert_layers
        self._staged = plan.recipe.generator.wake == "staged"
        # Other MoE kernels keep the experts in a layout of their own, which vLLM can rebuild layer by layer.
        self._rebuilds_layers = plan.architecture.has_experts and arguments.get("moe_backend", "triton") != "triton"
        self._asleep, self._is_rebuilding, self._names = False, False, itertools.count()
        self._constants: list[tuple[torch.Tensor, torch.Tensor]] = []

    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream:
        if self._is_on_cpu:  # Prefix cache hits would change the rounding, so results would vary by engine.
            self._llm.reset_prefix_cache()
        return VllmStream(self._llm.llm_engine, sampling, stop_ids, self._names, self._expert_layers)

    def sleep(self) -> None:
        if not self._asleep:
            self._constants = [(tensor, tensor.clone()) for tensor in self._plain_tensors()]
            self._llm.sleep(level=2)
            self._asleep = True

    def begin_refit(self) -> None:
        if self._is_rebuilding:  # vLLM would count a half-loaded layer's tensors twice, and finish it too early.
            raise RuntimeError("An aborted refit has left vLLM with half a layer, so this engine must be replaced.")
        self._is_rebuilding = self._rebuilds_layers
        if self._asleep:
            self._llm.wake_up(["weights"] if self._staged else None)
        # vLLM silently skips tensors that it cannot place, and its list of loaded names is unreliable.
        # So set each parameter's first value to NaN: `finish_refit` reports any NaN that remains.
        torch._foreach_mul_(list(self._first_values().values()), torch.nan)
        if self._rebuilds_layers:
            with torch.device(next(self._model.parameters()).device):
                initialize_layerwise_reload(self._model)

    @torch.no_grad()
    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        if self._rebuilds_layers:  # vLLM then keeps each tensor until its layer is complete.
            tensors = [(name, tensor.clone()) for name, tensor in tensors]
        self._model.load_weights(tensors)

    @torch.no_grad()
    def finish_refit(self) -> None:
        # Sleep also discards tensors that the trainer never sends, such as a router's bias. Reload them from disk.
        if self._untrained:
            self._model.load_weights((name, self._files.read(name)) for name in self._untrained)
        if self._rebuilds_layers:
            finalize_layerwise_reload(self._model, self._llm.model_config)
            self._is_rebuilding = False
        values = self._first_values()
        marked = torch.stack(list(values.values())).isnan().tolist()
        if missed := list(itertools.compress(values, marked)):
            raise RefitFailed(f"The refit did not reach these parameters of vLLM: {some_of(missed)}.")
        self._llm.llm_engine.reset_encoder_cache()
        if not self._llm.reset_prefix_cache():
            raise RefitFailed("vLLM kept its prefix cache, which holds keys and values from the old weights.")

    def wake(self) -> None:
        if self._asleep and self._staged:
            torch.cuda.empty_cache()  # The KV cache bypasses torch's allocator, so free what that has reserved.
            self._llm.wake_up(["kv_cache"])
        with torch.inference_mode():
            for tensor, saved in self._constants:
                tensor.copy_(saved)
            # Qwen3-VL adds these buffers in every pass. They are too large to save over a sleep, so zero them.
            for scratch in getattr(self._model, "deepstack_input_embeds", ()):
                scratch.zero_()
        self._asleep, self._constants = False, []

    def _plain_tensors(self) -> list[torch.Tensor]:
        """Small tensors that layers hold as plain attributes, such as Gemma 3n's scales. vLLM saves only buffers."""
        weights = {parameter.untyped_storage().data_ptr() for parameter in self._model.parameters()}
        held = (value for module in self._model.modules() for value in vars(module).values())
        small = (value for value in held if torch.is_tensor(value) and 0 < value.numel() <= _LARGEST_CONSTANT)
        return [t for t in small if t.is_contiguous() and t.untyped_storage().data_ptr() not in weights]

    def _first_values(self) -> dict[str, torch.Tensor]:
        parameters = ((name, p.detach()) for name, p in self._model.named_parameters() if p.is_floating_point())
        return {name: parameter[(0,) * parameter.ndim] for name, parameter in parameters if parameter.numel()}

    def readable(self) -> dict[str, torch.Tensor]:
        # vLLM renames a multimodal model's weights as it loads them.
        mapper = self._model.hf_to_vllm_mapper if self._renames else None
        stored = {
            own: name for name in self._files.described for own in (mapper.apply_list([name]) if mapper else [name])
        }
        found = {}
        for name, parameter in self._model.named_parameters():
            for own in stored.keys() & {name, name.partition(".")[2]}:
                found[stored[own]] = parameter.detach()
        return found
