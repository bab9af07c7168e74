"""Bridges the places where vLLM reads a model's config otherwise than transformers does."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from packaging.version import Version
from vllm import ModelRegistry

from checkpoints.model_config import read_config
from checkpoints.model_files import has_weights
from checkpoints.safetensors_index import stored_tensors
from grpo.errors import BadInput


def bridging_arguments(folder: Path) -> dict[str, Any]:
    """Prepares this process for that model, and returns further arguments of the engine."""
    config, is_oldest = read_config(folder), Version(version("vllm")) < Version("0.27")
    text = config.get_text_config()
    if is_oldest and config.model_type == "mistral3":
        _import_mistral3()
    if is_oldest and text.model_type == "gemma4_text":
        _require_unused_norms(folder, text.num_hidden_layers)
        return {"hf_overrides": _with_global_heads}
    return {"hf_overrides": _with_own_scaling} if text.model_type == "ministral3" else {}


def _require_unused_norms(folder: Path, layers: int) -> None:
    last = f"layers.{layers - 1}.self_attn.k_norm.weight"
    if has_weights(folder) and not any(name.endswith(last) for name in stored_tensors(folder)):
        raise BadInput(
            "vLLM 0.26 needs tensors of Gemma 4 that transformers leaves out when it saves one. "
            "Install a newer vLLM, or set `generator.backend=torch`."
        )


def _with_own_scaling(config: Any) -> Any:
    """vLLM knows these two settings only from Mistral's own files. Without them it computes another model."""
    text = config.get_text_config()
    if (rope := getattr(text, "rope_parameters", None) or {}).get("mscale_all_dim"):
        rope["apply_yarn_scaling"] = rope.get("mscale") != rope["mscale_all_dim"]
    if beta := rope.get("llama_4_scaling_beta"):
        text.llama_4_scaling = {
            "beta": beta,
            "original_max_position_embeddings": rope["original_max_position_embeddings"],
        }
    return config


def _with_global_heads(config: Any) -> Any:
    """transformers describes Gemma 4 layer by layer, and vLLM reads two settings for the layers with full attention."""
    text = config.get_text_config()
    if text.is_heterogeneous:
        full = text.per_layer_config[text.layer_types.index("full_attention")]
        text.per_layer_config = None
        text.global_head_dim, text.num_global_key_value_heads = full.head_dim, full.num_key_value_heads
        text.num_experts_per_tok = text.top_k_experts  # Its record of routed experts knows only that name.
    return config


def _import_mistral3() -> None:
    """vLLM imports two names for the vision tower that transformers no longer has. The tower never runs here."""
    from transformers.models.pixtral import modeling_pixtral

    vars(modeling_pixtral).setdefault("PixtralRotaryEmbedding", lambda *_: None)
    vars(modeling_pixtral).setdefault("position_ids_in_meshgrid", None)
    from vllm.model_executor.models.mistral3 import Mistral3ForConditionalGeneration as Model

    ModelRegistry.register_model(Model.__name__, Model)  # Else vLLM would import it again in another process.
