"""Where a reply ends, by the chat templates of real models, which TRL ships."""

import re
from importlib.resources import files

import pytest

from grpo.data.settings import Data
from grpo.data.tokenizer import Tokenizer
from tests.support.models import byte_tokenizer

ENDS = {
    "qwen2_5_base": {"<|im_end|>"},
    "qwen3_thinking_2507": {"<|im_end|>"},
    "llama3_1": {"<|eot_id|>"},
    "llama3_1_v2": {"<|eot_id|>"},
    "gemma3": {"<end_of_turn>"},
    "gemma4": {"<turn|>"},
    "mistral_v3": set(),
    "glm4moe": {"<|user|>"},
    "gptoss": {"<|return|>"},
    "cohere2": {"<|END_OF_TURN_TOKEN|>"},
    "olmo3_instruct": {"<|im_end|>"},
    "phi3_5": {"<|end|>"},
    "phi4_mini": {"<|end|>"},
}


def stops(folder, name, tokens=None, **settings):
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(re.findall(r"<[|/]?\w+\|?>", template) if tokens is None else tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return set(Tokenizer(folder, Data(train="unused", **settings)).stop_tokens.values())


@pytest.mark.parametrize("name", ENDS)
def test_the_end_of_a_turn_stops_a_reply_and_the_end_of_reasoning_does_not(tmp_path, name):
    assert stops(tmp_path, name) == {"</s>"} | ENDS[name]


def test_it_holds_for_prompts_that_were_rendered_beforehand_and_can_be_turned_off(tmp_path):
    assert stops(tmp_path, "qwen3", chat_template=False) == {"</s>", "<|im_end|>"}
    assert stops(tmp_path, "qwen3", stop_at_end_of_turn=False) == {"</s>"}


def test_a_turn_that_ends_in_ordinary_text_adds_no_stop(tmp_path):
    assert stops(tmp_path, "qwen3", tokens=["<|im_start|>"]) == {"</s>"}
