"""The `megatron` backend, on Megatron's inference wrapper and cache.

The sampling is our own. Megatron's has one random stream for all requests, so a group would depend on its batch.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper

from gpu.generators.decoding import decode, sample
from gpu.generators.padded_rows import PaddedRows
from gpu.generators.protocol import Request, Sample, Stream
from gpu.generators.waves import Waves
from gpu.models.megatron.delta_net import DecodingCache
from gpu.models.megatron.network import Network
from gpu.models.vision import Shown
from gpu.workers.ranks import Ranks
from grpo.algorithm.rollouts import STEPS_BETWEEN_PAUSES, Sampling


class MegatronGenerator:
    def __init__(self, network: Network, ranks: Ranks, max_batch: int) -> None:
        self._network, self._ranks, self._max_batch = network, ranks, max_batch

    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream:
        return Waves(partial(self._generate, sampling=sampling, stop_ids=stop_ids))

    def _generate(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]
    ) -> list[list[Sample]]:
        """Every rank gets all requests. The data- and context-parallel replicas divide them among themselves."""
        copy = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        copies = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
        decoder = _Decoder(self._network, self._ranks)
        routers = self._network.routers if sampling.records_experts else None
        with self._network.generating(), routers.recording() if routers else nullcontext():
            own = decode(lambda: decoder, requests[copy::copies], sampling, stop_ids, self._max_batch)
            decoder.serve_experts()
        is_leader = decoder.leader == self._ranks.rank
        decoder.free()
        torch.cuda.empty_cache()
        shares = dict(filter(None, self._ranks.each((copy, own) if is_leader else None)))
        return [shares[at % copies][at // copies] for at in range(len(requests))]

    def sleep(self) -> None:
        """Nothing to free: only the weights are held between calls."""

    def begin_refit(self) -> None:
        """Nothing to prepare: `load` writes straight into the parameters."""

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in tensors:
            self._network.weights.take(name, tensor)

    def finish_refit(self) -> None:
        """No cache to invalidate."""

    def wake(self) -> None:
        """Nothing to restore: the KV cache is allocated for each batch."""

    def readable(self) -> dict[str, torch.Tensor]:
        return self._network.weights.own_parts()


class _Wrapper(GPTInferenceWrapper):
    def __init__(self, network: Network, rows: int, tokens: int) -> None:
        super().__init__(network.module, DecodingCache(rows, tokens))
        self._network, self._positions = network, torch.arange(tokens, device=network.device)

    def _forward(self, given: dict[str, Any]) -> torch.Tensor:
        """Returns hidden states, not logits, because only the last token's logits are needed."""
        arguments = {"attention_mask": given["attention_mask"], "inference_context": self.inference_context}
        # RoPE depends only on relative positions, so left padding does not change the result.
        return self._network.hidden_states(given["tokens"], self._positions, given["shown"], **arguments)


class _Decoder:
    def __init__(self, network: Network, ranks: Ranks) -> None:
        self._network, self._ranks, self.device = network, ranks, network.device
        self._group = parallel_state.get_model_parallel_group()
        self.leader = dist.get_process_group_ranks(self._group)[-1]
        """The rank, in the last pipeline stage, that samples the tokens and broadcasts them."""
        self._logits: torch.Tensor | None = None
        self._mask = torch.empty(0)

    def read(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[np.ndarray | None]:
        self._any_is_busy(True)
        rows, room = PaddedRows(requests, self.device), max(request.limit_in(sampling) for request in requests)
        room = min(room, STEPS_BETWEEN_PAUSES) if sampling.may_pause else room
        self._read(rows.ids, rows.mask, sum(request.copies for request in requests), room, rows.shown)
        return rows.fan_out(self, sampling)

    def free(self) -> None:
        self._logits = None
        vars(self).pop("_wrapper", None)

    def keep(self, rows: torch.Tensor) -> None:
        self._wrapper.inference_context.keep(rows, self._mask.shape[1])
        self._mask, self._logits = self._mask[rows], None if self._logits is None else self._logits[rows]

    def draw(self, draws: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
        drawn = draws.new_zeros((2, len(draws)))
        if self._ranks.rank == self.leader:
            assert self._logits is not None
            drawn[0], drawn[1] = sample(self._logits, draws, sampling)
        if self._group.size() > 1:
            dist.broadcast(drawn, self.leader, self._group)
        return drawn[0].long(), drawn[1].float()

    def advance(self, tokens: torch.Tensor) -> None:
        self._any_is_busy(True)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=True)
        self._forward(tokens[:, None], self._mask[:, None, None])

    def experts(self, rows: int, tokens: int) -> torch.Tensor:
        assert self._network.routers
        chosen = self._network.routers.latest(rows * tokens)
        if self._group.size() > 1:  # Each stage knows only its own layers.
            dist.all_reduce(chosen, dist.ReduceOp.MAX, self._group)
        return chosen.unflatten(0, (tokens, rows)).transpose(0, 1)

    def serve_experts(self) -> None:
        """With expert parallelism, runs dummy passes while other replicas still route tokens to this one's experts."""
        token = torch.ones((1, 1), dtype=torch.long, device=self.device)
        while self._any_is_busy(False):
            self._read(token, token, 1, 1)

    def _any_is_busy(self, is_busy: bool) -> bool:
        shares_experts = self._network.config.expert_model_parallel_size > 1
        return shares_experts and bool(self._ranks.total(torch.tensor(int(is_busy))))

    def _read(
        self, prompts: torch.Tensor, mask: torch.Tensor, rows: int, room: int, shown: Sequence[Shown] = ()
    ) -> None:
        """The cache is made for that many `rows`, with `room` for as many new tokens."""
        width = prompts.shape[1]
        self._wrapper = _Wrapper(self._network, rows, width + room)
        self._mask, itself = mask.bool(), torch.eye(width, dtype=torch.bool, device=self.device)
        # Padding attends to itself, so that no softmax row is fully masked.
        self._forward(prompts, (self._mask[:, None, None] | itself).tril(), shown)

    def _forward(self, tokens: torch.Tensor, visible: torch.Tensor, shown: Sequence[Shown] = ()) -> None:
        given = {"tokens": tokens, "position_ids": None, "attention_mask": visible, "shown": shown}
        # Not `run_one_forward_step`, whose inference mode would leave tensors in the layers that training cannot use.
        hidden = self._wrapper.forward_pass_with_pipeline_parallel(given)
        if self._network.is_last:
            own = self._network.own_logits(hidden[-1])
            self._logits = tensor_parallel.gather_from_tensor_model_parallel_region(own)
