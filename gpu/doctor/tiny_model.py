"""Writes a Qwen3 model with random weights, in a shape that the recipe's parallelism divides. It needs no torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from checkpoints.files import writing_to
from checkpoints.safetensors_index import SINGLE_FILE
from grpo.config.recipe import Recipe

BYTE_TOKENS = 256
_STOP = "</s>"
_WIDTH = 256
# Flex attention, FlashAttention and FlashInfer all support this head size.
_HEAD_SIZE = 64


def write_tiny_model(recipe: Recipe) -> None:
    folder, config, random = Path(recipe.model.name), tiny_config(recipe), np.random.default_rng(0)
    tensors = {name: _random_tensor(shape, random) for name, shape in _shapes(config).items()}
    with writing_to(folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / SINGLE_FILE, metadata={"format": "pt"})
        (folder / "tokenizer.json").write_text(_byte_tokenizer().to_str())
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _STOP}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tiny_config(recipe: Recipe) -> dict[str, Any]:
    split, engine = recipe.trainer.megatron, recipe.generator.tensor_parallel
    ways = math.lcm(2, split.tensor_parallel, engine)
    config = {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "dtype": "float32",
        "vocab_size": 64 * math.lcm(8, ways),
        "hidden_size": _WIDTH,
        "intermediate_size": 128 * ways,
        "num_hidden_layers": max(split.pipeline_parallel, 2),
        "num_attention_heads": 2 * math.lcm(ways, split.tensor_parallel * split.context_parallel),
        "num_key_value_heads": ways,
        "head_dim": _HEAD_SIZE,
        "max_position_embeddings": 1024,
        "tie_word_embeddings": False,
        "eos_token_id": BYTE_TOKENS,
    }
    if split.expert_parallel == 1 and not recipe.generator.vllm.get("enable_expert_parallel"):
        return config
    experts = math.lcm(4, split.expert_parallel, engine)
    return config | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": experts,
        # Route to every expert. Otherwise rounding could flip a routing choice, and the reference would differ.
        "num_experts_per_tok": experts,
        "moe_intermediate_size": 64 * engine,
        "norm_topk_prob": True,
    }


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    queries, keys = (config[f"num_{kind}_heads"] * _HEAD_SIZE for kind in ("attention", "key_value"))
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (_WIDTH,),
        "self_attn.q_proj": (queries, _WIDTH),
        "self_attn.k_proj": (keys, _WIDTH),
        "self_attn.v_proj": (keys, _WIDTH),
        "self_attn.o_proj": (_WIDTH, queries),
        "self_attn.q_norm": (_HEAD_SIZE,),
        "self_attn.k_norm": (_HEAD_SIZE,),
        "post_attention_layernorm": (_WIDTH,),
    }
    mlps = {"mlp": config["intermediate_size"]}
    if experts := config.get("num_experts"):
        layer["mlp.gate"] = (experts, _WIDTH)
        mlps = {f"mlp.experts.{at}": config["moe_intermediate_size"] for at in range(experts)}
    for mlp, width in mlps.items():
        layer |= {f"{mlp}.{part}_proj": (width, _WIDTH) for part in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = (_WIDTH, width)
    table = (config["vocab_size"], _WIDTH)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": table, "model.norm": (_WIDTH,), "lm_head": table}
    for at in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{at}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _random_tensor(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Each value is exact in bfloat16, so that every compute type starts from the same model."""
    noise = random.standard_normal(shape, np.float32)
    values = 1 + noise / 10 if len(shape) == 1 else noise / math.sqrt(shape[1])
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


def _byte_tokenizer() -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_STOP])
    return tokenizer
