"""A sequence classifier as a reward. It runs on the CPU, in a reward process of its own."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from grpo.data.problems import Messages

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]


def reward_model(model: str, revision: str | None = None, label: str | None = None) -> Callable[..., float]:
    """The classifier's one output, or the probability of `label` if it has several."""
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig, AutoTokenizer

    is_local = os.path.isdir(model) or model.startswith(("/", "."))  # noqa: PTH112
    folder = Path(model if is_local else snapshot_download(model, revision=revision, allow_patterns=_FILES))
    if not any(folder.glob("*.safetensors")):
        raise ValueError("`model` is no folder or Hub name with safetensors weights")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        raise ValueError(f"`model` is a {' '.join(config.architectures or ['model'])}, and no sequence classifier")
    labels = {name: at for at, name in config.id2label.items()}
    if (label not in labels) if len(labels) > 1 else label is not None:
        raise ValueError(f"`label` must be one of {', '.join(labels)}" if len(labels) > 1 else "it has no labels")
    context = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**31)
    classifier = functools.cache(functools.partial(_load, folder))

    def reward(completion: str, messages: Messages, transcript: Messages) -> float:
        import torch

        inputs = _encoded(tokenizer, _conversation(messages, transcript))
        if (length := inputs["input_ids"].shape[1]) > context:  # Cutting it would hide the end of the reply.
            raise ValueError(f"the conversation has {length} tokens, and the reward model reads at most {context}")
        with torch.inference_mode():
            logits = classifier()(**inputs).logits[0].float()
        return float(logits.softmax(-1)[labels[label]] if label else logits[0])

    vars(reward)["holds_a_model"] = True
    return reward


def _load(folder: Path) -> Any:
    from transformers import AutoModelForSequenceClassification

    loaded, report = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype="float32", use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if missing := report["missing_keys"]:  # They would be random.
        raise ValueError(f"the reward model's files lack {', '.join(sorted(missing)[:3])}")
    return loaded.eval()


def _conversation(messages: Messages, transcript: Messages) -> Messages:
    """A prompt that ends with the assistant's turn has the start of the reply."""
    if messages[-1]["role"] != "assistant":
        return [*messages, *transcript]
    first, *rest = transcript
    return [*messages[:-1], first | {"content": messages[-1]["content"] + first["content"]}, *rest]


def _encoded(tokenizer: Any, conversation: Messages) -> Any:
    if tokenizer.chat_template:
        return tokenizer.apply_chat_template(conversation, return_tensors="pt", return_dict=True)
    *asked, reply = (message["content"] for message in conversation)
    return tokenizer("\n\n".join(asked), reply, return_tensors="pt")
