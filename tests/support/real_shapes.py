"""Models in the shapes of real ones. Their weights are holes in a file, which take no disk and load at once."""

import json

import numpy as np
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.workload import QWEN_1_5B
from checkpoints.tensor_names import empty_model
from grpo.algorithm.rollouts import Completion, Group, GroupId, Score
from tests.support.models import byte_tokenizer

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "tie_word_embeddings": False}
SHAPES = {
    "Qwen2.5-1.5B": ("qwen2", QWEN_1_5B),
    "Qwen3-8B": (
        "qwen3",
        _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        _QWEN3
        | {"hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}


def save_hollow_model(name, folder, **changes):
    kind, shape = SHAPES[name]
    transformers.AutoConfig.for_model(kind, **shape | changes, dtype="bfloat16").save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    model, tensors, end = empty_model(folder), {}, 0
    for stored, tensor in revert_weight_conversion(model, dict(model.named_parameters())).items():
        tensors[stored] = {
            "dtype": "BF16",
            "shape": tensor.shape,
            "data_offsets": [end, end := end + 2 * tensor.numel()],
        }
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


def full_groups(count, prompt_tokens, new_tokens):
    """Of eight completions each, all of which are trained on."""

    def completion(reward):
        ids, logprobs = np.ones(new_tokens, np.int32), np.zeros(new_tokens, np.float32)
        return Completion(ids, logprobs, np.ones(new_tokens, bool), "", False, Score(float(reward)))

    prompt = np.ones(prompt_tokens, np.int32)
    return [Group(GroupId(1, 0, at), 0, "", prompt, tuple(map(completion, range(8)))) for at in range(count)]
