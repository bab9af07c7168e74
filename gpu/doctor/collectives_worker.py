"""The worker for the `collectives` check."""

import time

import torch
import torch.distributed as dist

from gpu.doctor.rank import Rank

_TIMED_BYTES = {"cpu": 2**24, "cuda": 2**28}
_REPEATS = 5
_PIECE = 1024


class CollectivesWorker(Rank):
    def wrong_collectives(self) -> list[str]:
        """Runs each collective that training and refit use. Returns the names of those with a wrong result here."""
        rank, size, device = self.ranks.rank, self.ranks.size, self.plan.device
        # sent[r, p] is what rank r has for rank p. No value is zero, and integers sum exactly.
        sent = torch.arange(1, size * size + 1).view(size, size, 1)
        own = sent[rank].expand(-1, _PIECE).contiguous().to(device)
        summed, broadcast = own.clone(), own.clone()
        gathered, exchanged, scattered = torch.zeros_like(own), torch.zeros_like(own), torch.zeros_like(own[:1])
        dist.all_reduce(summed)
        dist.broadcast(broadcast, 0)
        dist.all_gather_into_tensor(gathered, own[:1])
        dist.reduce_scatter_tensor(scattered, own)
        dist.all_to_all_single(exchanged, own)
        found_and_due = {
            "all-reduce": (summed, sent.sum(0)),
            "broadcast": (broadcast, sent[0]),
            "all-gather": (gathered, sent[:, 0]),
            "reduce-scatter": (scattered, sent[:, rank].sum()),
            "all-to-all": (exchanged, sent[:, rank]),
        }
        return [name for name, (found, due) in found_and_due.items() if (found.cpu() != due).any()]

    def bus_bandwidth(self) -> float:
        """Bytes a second in an all-reduce, scaled as NVIDIA's nccl-tests do, so that it compares with a link's."""
        size, values = self.ranks.size, torch.zeros(_TIMED_BYTES[self.plan.device] // 4, device=self.plan.device)
        seconds = []
        for _ in range(_REPEATS):
            began = time.perf_counter()
            dist.all_reduce(values)
            values[0].item()  # Waits for the GPU.
            seconds.append(time.perf_counter() - began)
        return values.nbytes * 2 * (size - 1) / size / min(seconds)
