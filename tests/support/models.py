"""Tiny random models with a byte tokenizer."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS, EOS = 256, 257
# Many stop tokens, so that a random model's completions vary in length.
STOPS = [EOS, *range(200, 230)]
# Wider than the tokenizer, as in many real models.
VOCABULARY = 288
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
    "attention_dropout": 0.3,  # It must stay off.
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "shared_expert_intermediate_size": 32,
}
KINDS = {
    "llama": ("llama", COMMON | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", COMMON),
    "qwen3": ("qwen3", COMMON | {"tie_word_embeddings": False}),
    "moe": ("qwen3_moe", COMMON | _EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "sliding": (
        "gemma2",
        COMMON | {"sliding_window": 4, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    ),
    # Its router's bias is a buffer for transformers, and a parameter for vLLM.
    "router-bias": (
        "glm4_moe",
        COMMON | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    # Its router's bias has another name in the files.
    "renamed-bias": ("minimax_m2", COMMON | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    # Its router is fp32 whatever the rest is, and has a frozen parameter.
    "fp32-router": ("ernie4_5_moe", COMMON | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}),
    # Each of its layers attends twice.
    "twice": ("diffllama", COMMON | {"attention_dropout": 0.0}),
    # It makes an attention mask of its own.
    "own-mask": ("doge", COMMON),
    # It hands no further arguments to its attention.
    "no-arguments": ("nemotron", COMMON),
    # Its router is a linear layer.
    "linear-router": ("phimoe", COMMON | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "recurrent": ("qwen3_next", COMMON | _EXPERTS | _RECURRENT),
    # Its `base_model` has the output layer, and its attention goes in chunks.
    "chunked": (
        "llama4_text",
        COMMON | {"intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 8},
    ),
    "wide-heads": ("llama", COMMON | {"head_dim": 512}),
    "sinks": ("gpt_oss", COMMON | {"sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": BOS, "eos_token_id": EOS},
    ),
}


def save_tiny_model(kind, folder, *, seed=0, dtype=torch.float32, varied=False, **changes):
    """`varied` gives norms and biases random values too, so that mixing two of them up shows."""
    model_type, settings = KINDS[kind]
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings | changes)
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("correction_bias"):  # It starts as zeros, which a bias that was never loaded has too.
            tensor.normal_(std=0.2)
        elif varied and tensor.ndim == 1:
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.to(dtype).save_pretrained(folder)
    # Settings that would make sampling greedy, if anything read them.
    generation = {"eos_token_id": STOPS, "do_sample": True, "top_k": 1, "temperature": 0.01}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_calling_model(folder):
    """Each of its spare tokens is a whole tool call, so that even at random it makes many."""
    save_tiny_model("llama", folder)
    calls = [json.dumps({"name": "add", "arguments": {"a": at, "b": 1}}) for at in range(24)]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<tool_call>{call}</tool_call>" for call in (*calls, "{", '{"name": "add"}')])
    tokenizer.save_pretrained(folder)
    return folder


def byte_tokenizer(chat_template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=chat_template
    )
