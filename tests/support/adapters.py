"""Adapters as supervised fine-tuning with PEFT leaves them."""

import json

import peft
import torch
from transformers import AutoTokenizer

from tests.support.parts import plain_model

IDS = torch.arange(40, 60)[None]


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=ids).logits


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_adapter(base, folder, *, new_tokens=(), **settings):
    """Returns PEFT's model, in which all that the adapter trains has moved."""
    torch.manual_seed(1)
    model = plain_model(base)
    if new_tokens:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(new_tokens))
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.05 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return adapted
