import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo.errors import BadInput
from grpo.problems import Problem, load_data
from grpo.prompt_lengths import measure_prompts
from grpo.tokenizer import Tokenizer
from tests.support.models import BOS, STOPS, VOCABULARY, save_tiny_model

ROWS = [{"prompt": "Größe?\u2028", "answer": "007"}, {"prompt": "Two?", "answer": "2"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "data.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_data(str(tmp_path / "data.jsonl"))

    return load


@pytest.mark.parametrize(
    "saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("\n", "\n \n"), CLEAN[:-1]]
)
def test_a_file_as_people_save_it_is_the_same_data(load, saved):
    data = load(saved)
    assert [problem.columns for problem in data.problems] == ROWS
    assert data.fingerprint == load(CLEAN).fingerprint != load(CLEAN.replace("Two", "Six")).fingerprint


def test_parquet_from_the_hub_is_the_same_data(load, tmp_path, hub):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "train.parquet")
    hub.files["datasets/team/sums"] = {"main/train.parquet": (tmp_path / "train.parquet").read_bytes()}
    assert load_data("hf://datasets/team/sums/main/train.parquet").fingerprint == load(CLEAN).fingerprint
    with pytest.raises(BadInput, match="cannot be fetched"):
        load_data("hf://datasets/team/sums/main/absent.parquet")


def test_answers_become_text_and_gsm8k_gives_its_last_line(load):
    rows = [{"question": "q", "answer": "1 + 1 = 2\n#### 1,000"}, {"prompt": "p", "answer": 7, "level": 3}]
    first, second = load("\n".join(map(json.dumps, rows))).problems
    assert (first.text, first.columns["answer"]) == ("q", "1,000")
    assert second.columns == {"prompt": "p", "answer": "7", "level": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "one JSON object on each line"),
        (b'["a"]', "no JSON object"),
        (b'{"text": "a"}', "no `prompt` or `question`. Its columns are: text"),
        (b'{"prompt": " "}', "is empty"),
        (b'{"prompt": null}', "is null"),
        (b'{"prompt": [{"role": "user"}]}', "list of messages"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "assistant's turn"),
        (b'{"prompt": "a", "prompt": "b"}', "stands twice"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        pytest.param(b"[" * 100_000, "nests", id="deep"),
        pytest.param(b" " * 17_000_000, "over 16 MB", id="long"),
    ],
)
def test_a_bad_row_is_named(load, line, message):
    with pytest.raises(BadInput, match=rf"data\.jsonl, row 3: .*{message}"):
        load(CLEAN.encode() + line)


def test_the_built_in_data_holds_out_other_prompts():
    train, held_out = ({p.text for p in load_data(f"builtin:ages/{split}").problems} for split in ("train", "eval"))
    assert (len(train), len(held_out), train & held_out) == (2000, 100, set())


def test_a_prompt_has_one_start_token_with_or_without_a_template(tiny, tmp_path):
    problem = Problem("row 1", {"prompt": "Hi"})
    (save_tiny_model("llama", tmp_path) / "chat_template.jinja").unlink()
    for folder, text in ((tiny(), "user: Hi\nassistant:"), (tmp_path, "Hi")):
        ids = Tokenizer(folder).encode(problem)
        assert (ids[0], list(ids).count(BOS), Tokenizer(folder).decode(ids)) == (BOS, 1, text)


def test_every_declared_stop_token_counts_and_padding_ids_decode_to_nothing(tiny):
    tokenizer = Tokenizer(tiny())
    letter = tokenizer.encode(Problem("", {"prompt": "x"}))[1]
    assert tokenizer.stop_ids == set(STOPS)
    assert tokenizer.decode(np.array([letter, VOCABULARY - 1, letter, STOPS[-1]])) == "uu"


def test_long_prompts_are_found_and_a_template_refuses_early(tiny):
    tokenizer = Tokenizer(tiny())
    problems = [Problem(f"row {n}", {"prompt": "é" * n}) for n in range(1, 1000, 37)]
    lengths = [len(tokenizer.encode(problem)) for problem in problems]
    for limit in (60, 500, 1500):
        too_long, longest = measure_prompts(problems, tokenizer, limit)
        assert too_long == [at for at, length in enumerate(lengths) if length > limit]
        assert max(length for length in lengths if length <= limit) <= longest <= limit
    with pytest.raises(BadInput, match=r"row 9: .*no tools here"):
        measure_prompts([*problems, Problem("row 9", {"prompt": [{"role": "tool", "content": "x"}]})], tokenizer, 5000)
