"""Today's model families, as tiny random models in the layout and with the chat template that their makers publish."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.metadata import distribution

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import COMMON, EOS, STOPS, byte_tokenizer

WINDOW = 6
_CONTROL_TOKEN = r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<\w+_of_turn>"
_ENDS_OF_A_CALL = ("<|observation|>", "<|tool_response>", "<|call|>")
_TEXT = COMMON | {"vocab_size": 384, "attention_dropout": 0.0}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 32}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_MISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 32.0, "original_max_position_embeddings": 64}
_MISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
_GEMMA_4 = {
    "num_hidden_layers": 4,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 384,
}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16, "n_group": 2}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "head_dim": 16, "topk_group": 1}


def _with_prediction_head(name):
    """Heads for multi-token prediction, which transformers does not load."""
    return lambda tensors, config: tensors | {name: torch.randn(64, 128).bfloat16()}


def _as_qwen3_5(tensors, config):
    """Its experts are stored fused, unlike those that transformers saves."""
    tensors = _with_prediction_head("mtp.fc.weight")(tensors, config)
    for prefix in {found[1] for name in tensors if (found := re.match(r"(.*\.experts)\.\d", name))}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{at}.{part}_proj.weight") for at in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def _as_gemma_3(tensors, config):
    """Its tower has the names of an older transformers."""
    return {re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", n): t for n, t in tensors.items()}


def _as_gemma_4(tensors, config):
    """The layers that share another's keys still have their own, unused."""
    for name, tensor in list(tensors.items()):
        if found := re.fullmatch(r"(.*language_model.layers\.)(\d)(\.self_attn\.[kv]_.*)", name):
            tensors[f"{found[1]}{int(found[2]) + 2}{found[3]}"] = tensor.clone()
    return tensors


def _as_mistral(tensors, config):
    """transformers tells a Ministral by its `layer_types`."""
    config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    return tensors


def in_fp8(block):
    def quantized(tensors, config):
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
        }
        for name in [
            name for name in tensors if re.search(r"model\.layers\..*proj.*weight", name) and "eh_" not in name
        ]:
            values = tensors[name].float()
            rows, columns = block or values.shape
            scales = (torch.rand(-(-len(values) // rows), -(-values.shape[1] // columns)) + 1) / 300
            spread = torch.kron(scales, torch.ones(rows, columns))[: len(values), : values.shape[1]]
            tensors[name] = (values / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales if block else scales.squeeze()
        return tensors

    return quantized


def _as_deepseek(tensors, config):
    return in_fp8([32, 32])(_with_prediction_head("model.layers.2.eh_proj.weight")(tensors, config), config)


def _in_mxfp4(tensors, config):
    config["quantization_config"] = {"quant_method": "mxfp4"}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return tensors


@dataclass(frozen=True)
class Family:
    title: str
    model_type: str
    template: str
    text: dict = field(default_factory=dict)
    wrapper: dict | None = None
    as_published: Callable = lambda tensors, config: tensors
    tool_format: str | None = None
    on_megatron: bool = False
    no_vllm_on_cpu: str | None = None
    """Why vLLM cannot run it without a GPU."""
    real_weights: str | None = None


FAMILIES = {
    "llama": Family(
        "Llama",
        "llama",
        "llama3_1",
        tool_format="Llama",
        on_megatron=True,
        real_weights="SmolLM2, and SmolVLM with `fsdp`",
    ),
    "qwen3": Family("Qwen3", "qwen3", "qwen3", tool_format="Hermes", on_megatron=True),
    "qwen3-moe": Family("Qwen3 MoE", "qwen3_moe", "qwen3", _EXPERTS, tool_format="Hermes", on_megatron=True),
    "qwen3-next": Family(
        "Qwen3-Next",
        "qwen3_next",
        "qwen3_instruct_2507",
        _DELTA_NET | _SHARED_EXPERT,
        tool_format="Hermes",
        on_megatron=True,
    ),
    "qwen3.5": Family(
        "Qwen3.5",
        "qwen3_5",
        "qwen3_5_think",
        _DELTA_NET | {"rope_parameters": _MROPE},
        {"vision_config": _QWEN_TOWER},
        _as_qwen3_5,
        "Qwen XML",
        on_megatron=True,
    ),
    "qwen3.5-moe": Family(
        "Qwen3.5 MoE",
        "qwen3_5_moe",
        "qwen3_5_think",
        _DELTA_NET | _SHARED_EXPERT | {"rope_parameters": _MROPE},
        {"vision_config": _QWEN_TOWER},
        _as_qwen3_5,
        "Qwen XML",
        on_megatron=True,
    ),
    "ministral": Family(
        "Ministral", "ministral", "mistral_medium_3_5", _SLIDING, None, _as_mistral, "Mistral", on_megatron=True
    ),
    "mistral3": Family(
        "Mistral 3",
        "mistral3",
        "mistral_medium_3_5",
        {"model_type": "ministral3", "rope_parameters": _MISTRAL_ROPE},
        {"vision_config": _TOWER | {"head_dim": 16, "image_size": 28, "patch_size": 14}, "image_token_index": 383},
        in_fp8(None),
        "Mistral",
    ),
    "deepseek-v3": Family(
        "DeepSeek-V3",
        "deepseek_v3",
        "deepseekv3_v3",
        _ROUTED | _LATENT,
        None,
        _as_deepseek,
        "DeepSeek",
        no_vllm_on_cpu="latent attention",
    ),
    "glm4-moe": Family(
        "GLM-4 MoE", "glm4_moe", "glm4moe", _ROUTED, None, _with_prediction_head("model.layers.2.eh_proj.weight"), "GLM"
    ),
    "gemma2": Family("Gemma 2", "gemma2", "gemma", _SLIDING | {"attn_logit_softcapping": 0.5}),
    "gemma3": Family(
        "Gemma 3",
        "gemma3",
        "gemma3",
        _SLIDING,
        {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
        _as_gemma_3,
    ),
    "gemma4": Family(
        "Gemma 4",
        "gemma4",
        "gemma4",
        _GEMMA_4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8},
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}},
        _as_gemma_4,
        "Gemma",
    ),
    "gemma4-moe": Family(
        "Gemma 4 MoE",
        "gemma4",
        "gemma4",
        _GEMMA_4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
        {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}},
        tool_format="Gemma",
    ),
    "gpt-oss": Family(
        "gpt-oss",
        "gpt_oss",
        "gptoss",
        _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
        None,
        _in_mxfp4,
        "gpt-oss",
    ),
    "olmo3": Family(
        "OLMo 3", "olmo3", "olmo3_instruct", _SLIDING | {"head_dim": 32, "hidden_size": 128}, tool_format="OLMo"
    ),
}


def template_named(name):
    """TRL ships the makers' own."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def save_family(name, folder):
    family = FAMILIES[name]
    torch.manual_seed(0)
    text = _TEXT | family.text
    settings = {"text_config": text, "eos_token_id": EOS} | family.wrapper if family.wrapper else text
    loader = transformers.AutoModelForImageTextToText if family.wrapper else transformers.AutoModelForCausalLM
    model = loader.from_config(transformers.AutoConfig.for_model(family.model_type, **settings))
    for own, tensor in model.state_dict().items():
        if own.endswith("A_log"):  # With the usual first values, a layer would forget a token at once.
            tensor.uniform_(-4, -1)
        elif own.endswith("correction_bias"):  # A larger one would decide most of the routing by itself.
            tensor.normal_(std=0.03)
        elif tensor.ndim == 1:  # So that mixing up two norms or biases shows.
            tensor.add_(0.2 * torch.randn_like(tensor))
        elif not tensor.any():
            tensor.normal_(std=0.1)
    model.bfloat16().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = family.as_published(load_file(folder / "model.safetensors"), config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = byte_tokenizer(template := template_named(family.template))
    tokenizer.add_tokens(sorted({*re.findall(_CONTROL_TOKEN, template)}), special_tokens=True)
    tokenizer.save_pretrained(folder)
    ends = [at for token, at in tokenizer.get_added_vocab().items() if token in _ENDS_OF_A_CALL]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS + ends}))
    return folder
