"""The work that both trainers are timed on: a model, and prompts and completions of known length."""

import json
import math
import random
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

# Unused in SmolLM2's training, so neither it nor a random model is likely to end a completion early.
STOP = 15
QWEN_1_5B = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
QWEN_7B = QWEN_1_5B | {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
SMOLLM_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
REWARD = "import zlib\ndef noise(completion): return zlib.crc32(completion.encode()) / 2**32\n"


@dataclass(frozen=True)
class Work:
    pretrained: str | None
    """None is random weights in `shape`."""
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int
    on_gpu: bool
    trl_microbatches: tuple[int, ...]
    usual_tokens: int | None = None
    """If set, each token ends its completion with a chance of one in this many."""
    shape: dict = field(default_factory=QWEN_1_5B.copy)
    median_tokens: int | None = None
    """If set, the lengths are log-normal. The output layer must not be tied."""


WORK = {
    "cpu": Work("HuggingFaceTB/SmolLM2-135M-Instruct", 4, 8, 96, 32, False, (8, 16, 32)),
    "gpu": Work(None, 32, 8, 256, 512, True, (4, 8, 16, 32)),
    "gpu-long-prompts": Work(None, 32, 8, 2048, 256, True, (2, 4, 8)),
    "gpu-varied": Work(None, 32, 8, 256, 2000, True, (2, 4, 8), usual_tokens=600),
}
LONG_TAILS = {
    "cpu": Work(None, 4, 8, 96, 240, False, (), shape=SMOLLM_135M, median_tokens=24),
    "gpu": Work(None, 32, 8, 256, 4000, True, (), shape=QWEN_1_5B | {"tie_word_embeddings": False}, median_tokens=400),
}


def prepare(work: Work, folder: Path, model: Path | None = None) -> None:
    """Writes model/, prompts.jsonl, reward.py and recipe.yaml. `model` is one that `save_model` has made already."""
    if model:
        (folder / "model").symlink_to(model)
    else:
        save_model(work, folder / "model")
    rng = random.Random(0)
    _write_rows(folder / "prompts.jsonl", ({"prompt": _digits(rng, work.prompt_tokens)} for _ in range(512)))
    (folder / "reward.py").write_text(REWARD)
    (folder / "work.json").write_text(json.dumps(asdict(work)))
    recipe = {
        "model": {"name": "model", "dtype": "bfloat16"},
        "data": {"train": "prompts.jsonl"},
        "rewards": ["reward.py:noise"],
        "output": "run",
        "rollout": {"prompts": work.prompts, "group": work.group, "max_new_tokens": work.new_tokens},
        "generator": {"backend": "vllm" if work.on_gpu else "torch"},
        "trainer": {} if work.on_gpu else {"microbatch_tokens": 8192},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def prepare_gsm8k(folder: Path, model: Path, evaluated: int = 256) -> None:
    """Writes a recipe.yaml that is the `gsm8k` recipe with `model`, and with made-up rows of about GSM8K's lengths."""
    rng = random.Random(0)
    for name, count in (("train", 512), ("eval", evaluated)):
        questions = (_digits(rng, round(rng.triangular(50, 240, 70))) for _ in range(count))
        _write_rows(folder / f"{name}.jsonl", ({"prompt": question, "answer": "18"} for question in questions))
    (folder / "reward.py").write_text(REWARD)
    recipe = {
        "extends": "gsm8k",
        "model": {"name": str(model)},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        # Random weights get no answer right, and equal rewards would leave nothing to train on.
        "rewards": ["math", "reward.py:noise"],
        "output": "run",
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))


def save_model(work: Work, folder: Path, device: str = "cpu") -> None:
    """Each digit is one token, so lengths are exact. On `cuda`, random weights are drawn many times faster."""
    torch.manual_seed(0)
    if work.pretrained:
        model = AutoModelForCausalLM.from_pretrained(work.pretrained, dtype=torch.bfloat16)
    else:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(Qwen2Config(**work.shape), dtype=torch.bfloat16).cpu()
    if work.usual_tokens:
        _stop_by_chance(model, 1 / work.usual_tokens)
    if work.median_tokens:
        _stop_log_normally(model, work.median_tokens, work.new_tokens)
    for config in (model.config, model.generation_config):
        config.eos_token_id = config.pad_token_id = STOP
    model.save_pretrained(folder)
    # BPE without merges, because transformers builds Qwen's tokenizer from the vocabulary whatever the file says.
    names = {at: f"w{at}" for at in range(model.config.vocab_size)} | {2000 + digit: str(digit) for digit in range(10)}
    digits, stop = Tokenizer(models.BPE({name: at for at, name in names.items()}, [])), names[STOP]
    PreTrainedTokenizerFast(tokenizer_object=digits, eos_token=stop, pad_token=stop).save_pretrained(folder)


def _digits(rng: random.Random, count: int) -> str:
    return "".join(rng.choices("0123456789", k=count))


def _write_rows(file: Path, rows) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


@torch.no_grad()
def _stop_by_chance(model, chance: float) -> None:
    """One channel is made to carry a constant through the layers, and serves as a bias of the stop token's logit."""
    embeddings = model.get_input_embeddings().weight
    embeddings[:, 0], embeddings[STOP, 1:] = 1, 0
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    hidden = model.model(torch.randint(STOP + 1, len(embeddings), (1, 256))).last_hidden_state[0, 128:]
    total = model.lm_head(hidden).float().logsumexp(-1)
    embeddings[STOP, 0] = ((total + math.log(chance)) / hidden[:, 0]).mean()


@torch.no_grad()
def _stop_log_normally(model, median: int, longest: int) -> None:
    """The layers compute as usual, and add nothing. Each token tells how far its completion is, and so what follows."""
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    words, width = model.lm_head.weight.shape
    stages = min(longest, width)
    stage_of = torch.arange(words) % stages
    stage_of[2000:2010] = 0  # The prompts' digits.
    lengths = torch.distributions.LogNormal(math.log(median), 1.0)
    survival = 1 - lengths.cdf((torch.arange(stages + 1) * longest / stages).clamp(min=1e-9))
    moves_on, stops = stages / longest, 1 - survival[1:] / survival[:-1]
    to_stage = torch.diag(moves_on * (1 - stops[:-1]), -1) + (1 - moves_on) * torch.eye(stages)
    to_stage[-1, -1] = 1
    chances = to_stage[stage_of] / stage_of.bincount()[stage_of, None]
    chances[STOP] = moves_on * stops
    model.get_input_embeddings().weight.copy_(torch.nn.functional.one_hot(stage_of, width))
    # The last norm makes a one into the square root of the width.
    model.lm_head.weight[:, :stages] = chances.clamp(min=1e-20).log() / math.sqrt(width)
