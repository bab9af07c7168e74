"""The peak memory of publication, for checkpoints of a few and of many shards."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARD_MEGABYTES = 200


def write(folder, layers):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from checkpoints.base_model import fetch_model
    from checkpoints.saving import Snapshot, join_shares, write_share
    from checkpoints.store import CheckpointStore, Manifest
    from grpo.config.recipe_files import load_recipe

    config = LlamaConfig(vocab_size=8192, hidden_size=1024, intermediate_size=4096, num_hidden_layers=int(layers))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    base, store = fetch_model(str(folder / "base")), CheckpointStore(folder)
    draft = Manifest(step=1, metrics={}, evaluations={}, versions={}, model=base, recipe=load_recipe("quickstart"))
    write_share(Snapshot(model.float().state_dict(), {}), folder / "new", 0)
    store.commit(folder / "new", join_shares(folder / "new", draft))


def publish(folder, layers):
    import transformers.models.llama.modeling_llama  # noqa: F401 (its import is no part of what is measured)

    from checkpoints.publishing.delivery import publish_path
    from grpo.config.recipe import Publish

    def peak_megabytes():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    before, began = peak_megabytes(), time.monotonic()
    publish_path(folder / "step-000001", str(folder / "model"), None, Publish(shard_megabytes=SHARD_MEGABYTES))
    shards = [file.stat().st_size / 1e6 for file in (folder / "model").glob("*.safetensors")]
    print(
        f"{layers} layers, {sum(shards):.0f} MB in {len(shards)} shards: {peak_megabytes() - before:.0f} MB above the "
        f"{before:.0f} MB of the imports, {time.monotonic() - began:.0f} s"
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        {"write": write, "publish": publish}[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
    else:
        for depth in ("16", "64"):
            with tempfile.TemporaryDirectory() as name:
                for part in ("write", "publish"):
                    subprocess.run([sys.executable, "-m", __spec__.name, part, name, depth], check=True)
