import json

import numpy as np
import pytest

from grpo.algorithm.order import ProblemOrder, SetShare
from grpo.algorithm.rollouts import GroupId
from grpo.algorithm.seeding import problem_order
from grpo.data import lengths
from grpo.data.lengths import PromptMeasurer, examine
from grpo.data.problems import Problem
from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from tests.support.models import BOS, STOPS, TEMPLATE, VOCABULARY, save_tiny_model


def tokenizer(folder, **settings):
    return Tokenizer(folder, Data(train="unused", **settings))


def test_a_prompt_has_one_start_token_with_or_without_a_template(tiny, tmp_path):
    (save_tiny_model("llama", tmp_path) / "chat_template.jinja").unlink()
    dialogue = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    for made, problem, text in (
        (tokenizer(tiny()), Problem("", "Hi"), "user: Hi\nassistant:"),
        (tokenizer(tiny(), chat_template=False), Problem("", "<s>Hi"), "Hi"),
        (tokenizer(tmp_path), Problem("", "Hi"), "Hi"),
        (tokenizer(tmp_path), Problem("", dialogue[:1], system_prompt="Be brief."), "Be brief.\n\nHi"),
        (tokenizer(tmp_path), Problem("", dialogue), "User: Hi\n\nAssistant: Hi\n\nUser: Hi\n\nAssistant:"),
    ):
        ids = made.encode(problem)
        assert (ids[0], list(ids).count(BOS), made.decode(ids)) == (BOS, 1, text)


def test_chat_template_arguments_are_obeyed_or_refused(tmp_path):
    (save_tiny_model("llama", tmp_path) / "chat_template.jinja").write_text(TEMPLATE + "{{ 'Hm' if think }}")
    assert tokenizer(tmp_path, chat_template_args={"think": True}).render(Problem("", "Hi")).endswith(":Hm")
    with pytest.raises(BadInput, match="does not use `thinking`"):
        tokenizer(tmp_path, chat_template_args={"thinking": True})


def test_every_declared_stop_token_counts_and_padding_ids_decode_to_nothing(tiny):
    made = tokenizer(tiny())
    letter = made.encode(Problem("", "x"))[1]
    assert made.stop_ids == set(STOPS)
    assert made.decode(np.array([letter, VOCABULARY - 1, letter, STOPS[-1]])) == "uu"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"prompt": "é" * n}) + "\n" for n in range(1, 1000, 7)))
    return load_splits(Data(train=str(tmp_path / "a.jsonl"))).train


def test_long_prompts_are_found_and_a_template_refuses_early(tiny, data):
    made = tokenizer(tiny())
    true = [len(made.encode(problem)) for problem in data]
    for limit in (60, 500, 1500):
        found = examine(data, [np.arange(len(data))], 1, PromptMeasurer(made, limit), lambda _: None)
        assert found.too_long == [at for at, length in enumerate(true) if length > limit]
        assert max(length for length in true if length <= limit) <= found.longest <= limit
    with pytest.raises(BadInput, match=r"row 9: .*no tools here"):
        PromptMeasurer(made, 5000).length(Problem("row 9", [{"role": "tool", "content": "x"}]))


@pytest.mark.parametrize("steps", [2, 11, 40])
def test_examining_only_what_a_run_draws_gives_it_the_same_prompts(tiny, data, monkeypatch, steps):
    def drawn():
        orders = [problem_order(3, round, 0, len(data)) for round in (0, 1)]
        found = examine(data, orders, 4 * steps, PromptMeasurer(tokenizer(tiny()), 1000), lambda _: None)
        walk = ProblemOrder(3, 4, [SetShare(len(data))], found.too_long)
        ids = [GroupId(step + 1, round, slot) for step in range(steps) for round in (0, 1) for slot in range(4)]
        return found.count, list(map(walk.problem_index, ids))

    whole = drawn()
    monkeypatch.setattr(lengths, "ALWAYS_EXAMINED", 10)
    count, indices = drawn()
    assert (indices, count < whole[0]) == (whole[1], steps < 40)
