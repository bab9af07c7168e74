"""Bridges the places where vLLM 0.26 expects an older transformers than 5.17."""

from importlib.metadata import version
from typing import Any

from packaging.version import Version
from vllm import ModelRegistry


def bridging_arguments(config: Any) -> dict[str, Any]:
    """Prepares this process for that model, and returns further arguments of the engine."""
    if Version(version("vllm")) >= Version("0.27"):
        return {}
    if config.model_type == "mistral3":
        _import_mistral3()
    override = {"gemma4_text": _with_global_heads, "ministral3": _with_own_scaling}.get(
        config.get_text_config().model_type
    )
    return {"hf_overrides": override} if override else {}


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
