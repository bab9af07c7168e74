"""One of two ranks that save a sharded model in NeMo RL's layouts, with torch's own writers."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

if __name__ == "__main__":
    rank, weights, target = int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", f"file://{target}/rendezvous", rank=rank, world_size=2)
    mesh, tensors = init_device_mesh("cpu", (2,)), load_file(weights)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    state = {name: distribute_tensor(tensor.to(torch.float32), mesh, [Shard(0)]) for name, tensor in tensors.items()}
    dcp.save({"model": state, "epoch": 3}, checkpoint_id=target / "dcp")
    dcp.save(state, checkpoint_id=target / "flat-dcp")
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(target / "shards"), save_distributed=True))
    dist.destroy_process_group()
