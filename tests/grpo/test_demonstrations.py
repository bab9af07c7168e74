"""What `sft` trains on, with the chat templates of real models, which TRL ships."""

import json
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from transformers import LlamaTokenizer

from grpo.algorithm.rollouts import Assignment, GroupId
from grpo.data.demonstrations import ConversationMeasurer, demonstration_group
from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from tests.grpo.test_chat import END_OF_SENTENCE, SCHEMAS
from tests.support.models import byte_tokenizer

ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "smollm2", "olmo3_think"), "<|im_end|>"),
    **{
        "llama3_1": "<|eot_id|>",
        "gemma3": "<end_of_turn>",
        "mistral": "</s>",
        "phi3": "<|end|>",
        "glm4moe": "<|user|>",
    },
    **dict.fromkeys(("deepseekv3", "deepseek_r1_distill"), END_OF_SENTENCE),
}
REASONING = ("qwen3", "qwen3_5_think", "olmo3_think", "glm4moe", "deepseekv3", "deepseek_r1_distill")
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def trained(tmp_path):
    """Gives each trained run of a row's tokens as text, with the text that it follows."""

    def runs_of(row, template="smollm2", tools=None, /, **settings):
        made = byte_tokenizer(template and (files("trl") / "chat_templates" / f"{template}.jinja").read_text())
        made.add_special_tokens({"eos_token": (ENDS | {"gptoss": "<|return|>"}).get(template, "</s>")})
        made.add_tokens(["<|call|>"], special_tokens=True)
        made.save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": "llama", "eos_token_id": made.vocab["<|call|>"]})
        )
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        data = Data(train=str(tmp_path / "rows.jsonl"), **settings)
        runs_of.tokenizer = tokenizer = Tokenizer(tmp_path, data, tools)
        runs_of.problem = problem = load_splits(data, with_replies=["train"]).train[0]
        group = demonstration_group(Assignment(GroupId(1, 0, 0), 0, problem, 0), tokenizer, 0)
        (completion,), found = group.completions, []
        edges = np.flatnonzero(np.diff(np.r_[False, completion.loss_mask, False]))
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            ids = np.r_[group.prompt_ids, completion.ids][group.sequence_to(completion, end - 1)]
            found.append((made.decode(ids[: start - end]), made.decode(ids[start - end :])))
            assert len(ids) <= ConversationMeasurer(tokenizer, 10**6).length(problem)
        assert ConversationMeasurer(tokenizer, 1).length(problem) >= len(ids)
        (tight := ConversationMeasurer(tokenizer, ConversationMeasurer(tokenizer, 1).length(problem))).length(problem)
        assert tight.largest_tree >= len(group.prompt_ids) + len(completion.ids)
        return found

    return runs_of


@pytest.mark.parametrize("template", ENDS)
def test_each_reply_follows_the_prompt_of_inference_and_ends_with_its_turn(trained, template):
    replies = [f"<think>\nHm{at}.\n</think>\n\n" * (template in REASONING) + f"Reply{at}." for at in (1, 2)]
    messages = chat("One?", replies[0], "Two?", replies[1])
    runs = trained({"messages": messages}, template)
    assert len(runs) == 2
    for at, (context, reply) in enumerate(runs, 1):
        assert context == trained.tokenizer.render(replace(trained.problem, prompt=messages[: 2 * at - 1]))
        assert reply.endswith(f"Reply{at}.{ENDS[template]}") and "?" not in reply
        assert (f"Hm{at}." in reply) == (template in REASONING)
        assert (context[-20:] + reply).count("<think>") == (template in REASONING)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Q", "completion": "A", "answer": "no"}, {}, ["A"]),
        ({"question": "Q", "answer": "So 2.\n#### 2"}, {}, ["So 2.\n#### 2"]),
        ({"problem": "Q", "solution": "no", "messages": chat("Q", "A")}, {}, ["A"]),
        (
            {
                "conversations": [
                    {"from": who, "value": who, "weight": at // 2}
                    for at, who in enumerate(["human", "bard", "human", "gpt"])
                ]
            },
            {},
            ["gpt"],
        ),
        ({"prompt": "Q", "response": 7}, {}, ["7"]),
        ({"prompt": "Q", "completion": "no", "best": "A"}, {"completion_column": "best"}, ["A"]),
        ({"prompt": chat("Q1", "shown", "Q2"), "completion": chat("", "A")[1:]}, {}, ["A"]),
        ({"prompt": chat("Q", "Well,"), "completion": " yes"}, {}, [" yes"]),
        ({"messages": chat("Q1", "A1", "Q2", "A2", "Q3")}, {}, ["A1", "A2"]),
        ({"messages": [m | {"weight": int(m["content"] == "A2")} for m in chat("Q1", "A1", "Q2", "A2")]}, {}, ["A2"]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, ["A"]),
        ({"instruction": "Do", "input": "it", "output": "A"}, {"template": "{{ instruction }} {{ input }}"}, ["A"]),
    ],
)
def test_the_usual_shapes_of_rows(trained, row, settings, expected):
    assert [reply for _, reply in trained(row, **settings)] == [f"{text}<|im_end|>" for text in expected]


def test_without_a_chat_template_the_completion_follows_the_prompt_as_it_stands(trained):
    assert trained({"prompt": "2 + 2 =", "completion": " 4"}, None) == [("<s>2 + 2 =", " 4</s>")]


@pytest.mark.parametrize("template", ["qwen2_5", "smollm2"])
def test_tool_calls_are_trained_as_the_run_would_read_them_and_results_are_not(trained, template):
    called = [CALLING, {"role": "tool", "name": "add", "content": "55"}]
    (asked, calling), (seen, final) = trained(
        {"messages": [*chat("Sum?"), *called, *chat("", "Five.")[1:]]}, template, SCHEMAS
    )
    (read,) = trained.tokenizer.calls_in(trained.tokenizer.encode_reply(calling))
    assert (read.name, read.arguments, final) == ("add", {"a": 2, "b": 3}, "Five.<|im_end|>")
    assert "echo" in asked and "55" in seen and "55" not in calling


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"prompt": "Q"}, "smollm2", "row 1: it has no reply in any of `completion`"),
        ({"prompt": "Q", "completion": None, "answer": 7}, "smollm2", "it has no reply in `completion`"),
        ({"prompt": "Q", "completion": chat("Q", "A")}, "smollm2", "does not begin with a reply"),
        ({"messages": [*chat("Q"), CALLING]}, "smollm2", "does not write this reply's tool calls"),
        ({"messages": [*chat("Q"), {"role": "Assistant", "content": "A"}, *chat("Q", "A")]}, "smollm2", "'Assistant'"),
        ({"messages": chat("Q")}, "smollm2", "row 1: it has no reply of the assistant's"),
        ({"prompt": "Q", "completion": " "}, "smollm2", "is empty"),
        ({"prompt": "Q", "completion": "A<|im_end|>B"}, "smollm2", "at which the model stops"),
        ({"prompt": "Q", "completion": "A"}, "deepseek_r1_distill", "has no </think>"),
        (
            {"messages": [*chat("Q"), {"role": "assistant", "content": "A", "reasoning_content": "So."}]},
            "smollm2",
            "reasoning",
        ),
    ],
)
def test_what_would_be_lost_or_teach_nonsense_is_refused(trained, row, template, message):
    with pytest.raises(BadInput, match=message):
        trained(row, template)


def test_a_template_that_rewrites_its_history_still_writes_each_reply(trained):
    final = {"role": "assistant", "content": "Five.", "thinking": "Done."}
    messages = [*chat("Sum?"), CALLING | {"thinking": "Add."}, {"role": "tool", "name": "add", "content": "5"}, final]
    (_, calling), (seen, last) = trained({"messages": messages}, "gptoss", SCHEMAS)
    assert "Add." in calling and calling.endswith("<|call|>") and "Add." in seen
    assert (
        last == "<|channel|>analysis<|message|>Done.<|end|><|start|>assistant<|channel|>final<|message|>Five.<|return|>"
    )


def test_a_reply_gets_no_leading_space_from_a_sentencepiece_tokenizer(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "H", "i", "\n", "Q", "\u2581H"]
    made = LlamaTokenizer({piece: at for at, piece in enumerate(pieces)}, [("\u2581", "H")])
    made.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer = Tokenizer(tmp_path, Data())
    assert [pieces[at] for at in tokenizer.encode_reply("Hi")] == ["\u2581H", "i"]
    assert [pieces[at] for at in tokenizer.encode_after("Q\n", "Hi</s>")] == ["H", "i", "</s>"]
