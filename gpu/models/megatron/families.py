"""The model families that run on megatron-core: which tensors of their files make up which of its parameters."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from transformers import PretrainedConfig

from grpo.errors import BadInput

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
_STATIC_ROPES = ("default", "linear", "llama3")


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: bool = False
    hybrid: bool = False
    """Gated DeltaNet layers, gated attention, zero-centred norm weights, and with experts a shared one."""
    separate_projections: bool = False
    """Gated DeltaNet's inputs are four tensors in the files, and not two."""


FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "ministral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
    "qwen3_moe": Family(qk_norm=True, experts=True),
    "qwen3_next": Family(qk_norm=True, experts=True, hybrid=True),
    "qwen3_5_text": Family(qk_norm=True, hybrid=True, separate_projections=True),
    "qwen3_5_moe_text": Family(qk_norm=True, experts=True, hybrid=True, separate_projections=True),
}
# Where the files of a wrapped model have its language model.
_WRAPPERS = {"qwen3_5": "model.language_model", "qwen3_5_moe": "model.language_model", "idefics3": "model.text_model"}
TOWER = "tower"


@dataclass(frozen=True)
class Rule:
    """Maps a Megatron parameter to its source tensors in the model's files. Layer and expert indices are global."""

    name: str
    sources: tuple[str, ...]
    split: Literal["rows", "columns", "none"] = "none"
    """How tensor-parallel ranks split it."""
    sections: tuple[torch.Tensor, ...] = ()
    """Row indices into the stacked sources. Tensor parallelism splits each section. Default: one for each source."""
    stacked_at: int | None = None
    """Where the parameter stands in its source, if that holds all experts of a layer."""

    @property
    def is_expert(self) -> bool:
        return ".local_experts." in self.name

    def within(self, ours: str, theirs: str) -> "Rule":
        return replace(self, name=f"{ours}.{self.name}", sources=tuple(f"{theirs}.{name}" for name in self.sources))


class Blueprint:
    def __init__(self, whole: PretrainedConfig, stored: Collection[str] = ()) -> None:
        """Raises for a model that Megatron would compute otherwise than transformers does.

        `stored` names the tensors in use. Only `rules` needs them.
        """
        self.config = config = whole.get_text_config()
        if config.model_type not in FAMILIES or not (config is whole or whole.model_type in _WRAPPERS):
            raise unsupported(f"is a {whole.model_type}, and none of {', '.join([*FAMILIES, *_WRAPPERS])}")
        self.family, self.is_tied, self._stored = FAMILIES[config.model_type], whole.tie_word_embeddings, stored
        self._prefix = _WRAPPERS.get(whole.model_type, "model")
        if stored and f"{self._prefix}.norm.weight" not in stored and "model.language_model.norm.weight" in stored:
            self._prefix = "model.language_model"  # A language model that was saved out of its wrapper.
        self._stacks_experts = any(name.endswith(".experts.gate_up_proj") for name in stored)
        # Llama has no such setting, whatever its config.json says.
        window = config.sliding_window if hasattr(type(config), "sliding_window") else None
        usual = "sliding_attention" if window else "full_attention"
        kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
        self.windows = [window if kind == "sliding_attention" else None for kind in kinds]
        rope = config.rope_parameters["rope_type"]
        for problem, found in {
            "has biases in its layers": getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False),
            f"has the activation {config.hidden_act}": config.hidden_act != "silu",
            f"has {rope} rope scaling": rope not in _STATIC_ROPES,
        }.items():
            if found:
                raise unsupported(problem)
        self.head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.recurrent = [kind == "linear_attention" for kind in kinds]
        dense = getattr(config, "mlp_only_layers", ())
        self.sparse = [
            self.family.experts and at not in dense and (at + 1) % getattr(config, "decoder_sparse_step", 1) == 0
            for at in range(config.num_hidden_layers)
        ]
        self.has_shared_expert = self.family.hybrid and any(self.sparse)

    def fields(self) -> dict[str, Any]:
        """The fields of `TransformerConfig` that the model's config decides."""
        config, family = self.config, self.family
        fields = {
            "num_layers": config.num_hidden_layers,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": getattr(config, "intermediate_size", None),
            "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": self.head_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "layernorm_zero_centered_gamma": family.hybrid,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
            "add_qkv_bias": family.qkv_bias,
            "qk_layernorm": family.qk_norm,
            "attention_output_gate": family.hybrid,
        }
        if any(self.sparse):
            fields |= {
                "num_moe_experts": config.num_experts,
                "moe_layer_freq": list(map(int, self.sparse)),
                "moe_ffn_hidden_size": config.moe_intermediate_size,
                "moe_router_topk": config.num_experts_per_tok,
                "moe_router_pre_softmax": not getattr(config, "norm_topk_prob", True),
                "moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size
                if family.hybrid
                else None,
                "moe_shared_expert_gate": family.hybrid,
            }
        if any(self.recurrent):
            sizes = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
            fields |= {f"linear_{size}": getattr(config, f"linear_{size}") for size in sizes}
            fields |= {"experimental_attention_variant": "gdn", "linear_attention_freq": list(map(int, self.recurrent))}
        return fields

    def rules(self) -> Iterator[Rule]:
        yield Rule(EMBEDDING, (f"{self._prefix}.embed_tokens.weight",), "rows")
        for at, (is_recurrent, is_sparse) in enumerate(zip(self.recurrent, self.sparse, strict=True)):
            mixer, their_mixer = (
                (self._delta_net(), "linear_attn") if is_recurrent else (self._attention(), "self_attn")
            )
            layer = [
                Rule("input_layernorm.weight", ("input_layernorm.weight",)),
                *(rule.within("self_attention", their_mixer) for rule in mixer),
                Rule("pre_mlp_layernorm.weight", ("post_attention_layernorm.weight",)),
                *(rule.within("mlp", "mlp") for rule in (self._experts() if is_sparse else _MLP)),
            ]
            yield from (rule.within(f"decoder.layers.{at}", f"{self._prefix}.layers.{at}") for rule in layer)
        yield Rule("decoder.final_layernorm.weight", (f"{self._prefix}.norm.weight",))
        yield Rule(OUTPUT, ("lm_head.weight",), "rows")
        for name in self._stored:
            if name.startswith(("model.vision_model.", "model.connector.")):
                yield Rule(TOWER + name.removeprefix("model"), (name,))

    def _attention(self) -> Iterator[Rule]:
        """Megatron stores each key head's queries, gates, key and value together."""
        groups, size, kinds = self.config.num_key_value_heads, self.head_size, 1 + self.family.hybrid
        widths = [self.config.num_attention_heads * kinds * size, groups * size, groups * size]
        queries, keys, values = torch.arange(sum(widths)).split(widths)
        queries = queries.view(groups, -1, kinds, size).transpose(1, 2)
        order = torch.cat([part.reshape(groups, -1) for part in (queries, keys, values)], dim=1).flatten()
        for kind in ("weight", "bias")[: 1 + self.family.qkv_bias]:
            yield Rule(f"linear_qkv.{kind}", tuple(f"{part}_proj.{kind}" for part in "qkv"), "rows", (order,))
        yield Rule("linear_proj.weight", ("o_proj.weight",), "columns")
        for part in "qk" if self.family.qk_norm else "":
            yield Rule(f"{part}_layernorm.weight", (f"{part}_norm.weight",))

    def _delta_net(self) -> Iterator[Rule]:
        """The reverse of attention: Qwen3-Next's files group rows by key head, and Megatron groups them by kind."""
        heads, key = self.config.linear_num_key_heads, self.config.linear_key_head_dim
        sharing = self.config.linear_num_value_heads // heads
        value = sharing * self.config.linear_value_head_dim
        by_source = [[key, key, value, value], [sharing, sharing]]
        sizes = [heads * sum(widths) for widths in by_source]
        sections = tuple(
            part.flatten()
            for rows, widths in zip(torch.arange(sum(sizes)).split(sizes), by_source, strict=True)
            for part in rows.view(heads, -1).split(widths, dim=1)
        )
        channels = [heads * key, heads * key, heads * value]
        if self.family.separate_projections:
            widths = [*channels, heads * value, heads * sharing, heads * sharing]
            sections = torch.arange(sum(widths)).split(widths)
        parts = ("qkv", "z", "b", "a") if self.family.separate_projections else ("qkvz", "ba")
        yield Rule("in_proj.weight", tuple(f"in_proj_{part}.weight" for part in parts), "rows", sections)
        yield Rule("conv1d.weight", ("conv1d.weight",), "rows", torch.arange(sum(channels)).split(channels))
        yield Rule("A_log", ("A_log",), "rows")
        yield Rule("dt_bias", ("dt_bias",), "rows")
        yield Rule("out_norm.weight", ("norm.weight",))
        yield Rule("out_proj.weight", ("out_proj.weight",), "columns")

    def _experts(self) -> Iterator[Rule]:
        yield Rule("router.weight", ("gate.weight",))
        for at in range(self.config.num_experts):
            own = f"experts.local_experts.{at}"
            if self._stacks_experts:
                for rule, source in zip(_MLP, ("gate_up_proj", "down_proj"), strict=True):
                    yield Rule(rule.name, (source,), stacked_at=at).within(own, "experts")
            else:
                yield from (replace(rule, split="none").within(own, f"experts.{at}") for rule in _MLP)
        if self.family.hybrid:
            yield from (rule.within("shared_experts", "shared_expert") for rule in _MLP)
            yield Rule("shared_experts.gate_weight", ("shared_expert_gate.weight",))


_MLP = (
    Rule("linear_fc1.weight", ("gate_proj.weight", "up_proj.weight"), "rows"),
    Rule("linear_fc2.weight", ("down_proj.weight",), "columns"),
)


def unsupported(problem: str) -> BadInput:
    return BadInput(
        f"The megatron backend cannot run this model, which {problem}. "
        "Use `trainer.backend=fsdp` and another generator."
    )
