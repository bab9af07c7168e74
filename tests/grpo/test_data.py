import csv
import gzip
import hashlib
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo.config.recipe_files import load_recipe
from grpo.data import json_rows
from grpo.data.files import require_plain_number
from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.data.toy import TOY_DATA
from grpo.errors import BadInput
from tests.support.shapes import SHAPES

ROWS = [
    {"prompt": 'Größe, "roughly";\nin cm?\u2028', "answer": "007", "level": "a"},
    {"prompt": "Two?", "answer": "1,000", "level": ""},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(map(row.get, rows[0]) for row in rows)])
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, name="data.jsonl", **settings):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_splits(Data(train=str(tmp_path / name), **settings))

    return load


SAVED = {
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": JSONL.replace("\n", "\n \n")[:-3],
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.JSON": json.dumps(ROWS, indent=2),
    "plain.parquet": parquet(ROWS),
    "plain.csv": table(),
    "excel.csv": "\ufeffsep=;\r\n" + table(delimiter=";").replace("\n", "\r\n"),
    "title.csv": "Questions, autumn,\n,,\n" + table(quoting=csv.QUOTE_ALL) + ",,\n\n",
    "index.csv": table([{"": at} | row for at, row in enumerate(ROWS)]),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "plain.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_is_the_same_data(load, name):
    data = load(SAVED[name], name).train
    assert [(problem.columns, problem.answer) for problem in data] == [(row, row["answer"]) for row in ROWS]
    assert data.fingerprint == load(JSONL).train.fingerprint != load(JSONL.replace("Two", "Six")).train.fingerprint


def test_headers_may_have_another_case(load):
    (problem,) = load("Prompt; ANSWER ;Level\nHi;1,50;3\n", "data.csv").train
    assert (problem.prompt, problem.answer, problem.columns["level"], problem.columns["Level"]) == (
        "Hi",
        "1,50",
        "3",
        "3",
    )


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), min_size=1).filter(
    lambda s: s == s.strip()
)


@given(
    st.lists(st.fixed_dictionaries({"prompt": CELLS, "answer": CELLS}), min_size=1, max_size=4), st.sampled_from(",;\t")
)
def test_any_text_survives_a_table_and_a_json_list(tmp_path_factory, rows, delimiter):
    folder = tmp_path_factory.mktemp("any")
    (folder / "a.csv").write_text(table(rows, delimiter=delimiter))
    (folder / "a.json").write_text(json.dumps(rows, ensure_ascii=False, indent=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", 3)
        for name in ("a.csv", "a.json"):
            assert [problem.columns for problem in load_splits(Data(train=str(folder / name))).train] == rows


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_question_and_answer(load, shape):
    row = SHAPES[shape]("What is it?", "12")
    for data in (load([row]), load(parquet([row]), "data.parquet")):
        assert (data.train[0].messages[-1], data.train[0].answer) == ({"role": "user", "content": "What is it?"}, "12")
        assert data.train[0].columns == row


def test_answers_stay_as_typed(load):
    typed = ["1.50", "1e3", "7", "true", "123456789012345678901234567890"]
    data = load("".join(f'{{"prompt": "p", "answer": {answer}}}\n' for answer in typed)).train
    assert [problem.answer for problem in data] == typed
    assert data[0].columns["answer"] == 1.5
    hashes = ["#####", "#### Title", "4111 #### #### 1234"]
    assert [problem.answer for problem in load([{"question": "q", "answer": a} for a in hashes]).train] == hashes
    assert [
        p.answer for p in load("prompt,answer,solution\na,  x,y\nb,,y\nQuestion,Answer,Solution", "a.csv").train
    ] == ["  x", "y", "Answer"]
    assert (
        load([{"problem": "p", "solution": r"\boxed{1} or $\boxed{\{\frac{1}{2}}$."}]).train[0].answer
        == r"\{\frac{1}{2}"
    )


def test_settings_name_columns_and_shape_the_prompt(load):
    rows = [{"Task": "Add {{ 1 }}", "gold": {"value": 3}, "unit": "cm"}]
    settings = {"prompt_column": "Task", "answer_column": "gold.value", "system_prompt": "Be brief."}
    (problem,) = load(rows, template=r"{{ prompt }} in {{ unit }}, as \boxed{answer}", **settings).train
    assert [message["content"] for message in problem.messages] == [
        "Be brief.",
        r"Add {{ 1 }} in cm, as \boxed{answer}",
    ]
    assert problem.answer == "3"
    assert load("Title\nx;y\n1;2\n", "data.csv", template="{{ x }}+{{ y }}").train[0].prompt == "1+2"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"template": "Solve {prompt}"}, "uses no column"),
        ({"template": "{{ prompt"}, "no Jinja template"),
        ({"template": "{{ topic }}"}, "row 1: `data.template` fails on it: 'topic' is undefined"),
        ({"prompt_column": "task"}, "row 1: it has no `task`"),
        ({"answer_column": "gold"}, "row 1: it has no `gold`"),
        ({"train_split": "train"}, "is for a folder or a Hub data set"),
        ({"subset": "main"}, "is for a folder or a Hub data set"),
        ({"holdout": 0.9}, "leaves none"),
    ],
)
def test_a_setting_that_does_not_fit_the_data_is_refused(load, settings, message):
    with pytest.raises(BadInput, match=message):
        load(JSONL, **settings).train[0]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "one JSON object on each line"),
        (b'["a"]', "no JSON object"),
        (b'{"text": "a"}', "Its columns are: text. Name one in `data.prompt_column`"),
        (b'{"prompt": " "}', "is empty"),
        (b'{"prompt": null}', "is null"),
        (b'{"prompt": 7}', "must be text"),
        (b'{"prompt": [{"role": "user"}]}', "list of messages"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "holds an image, and this run"),
        (b"{\"prompt\": \"[{'role': 'user'}]\"}", "written as text"),
        (b'{"prompt": [{"role": "assistant", "content": "a"}]}', "assistant's turn"),
        (b'{"instruction": "Translate", "input": "Hi"}', "`data.template`"),
        (b'{"Prompt": "a", "PROMPT": "b"}', "could be the column"),
        (b'{"prompt": "a", "prompt": "b"}', "stands twice"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        pytest.param(b'{"prompt": "a", "x": ' + b"[" * 60 + b"]" * 60 + b"}", "nests", id="nested"),
        pytest.param(b"[" * 100_000, "nests", id="deep"),
        pytest.param(b" " * 17_000_000, "over 16 million", id="long"),
    ],
)
def test_a_bad_row_is_named(load, line, message):
    with pytest.raises(BadInput, match=rf"data\.jsonl, row 3: .*{message}"):
        load(JSONL.encode() + line)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Title\nprompt,answer\n\nHow many?,1,000\n", "row 4: it has 3 cell"),
        ("a.csv", "prompt,answer\nHow\nmany?,1\n", "row 2: it has 1 cell"),
        ("a.csv", 'prompt,answer\n"How many?,1\nTwo?,2\n', "row 2: unexpected end of data"),
        ("a.tsv", 'prompt\tanswer\n"Hi", he said\t1\n', "row 2: .* own quotes doubled"),
        ("a.tsv", 'prompt\tanswer\n"To be\t1\nsize 5"\t3\n', "row 2: .*quote"),
        ("a.csv", "prompt,prompt\na,b\n", "row 1: the column `prompt` stands twice"),
        ("a.csv", "prompt\nGröße\n".encode("latin-1"), "row 2: it is not UTF-8"),
        ("a.csv", "prompt\nHi\n".encode("utf-16"), "row 1: it is not UTF-8"),
        ("a.csv", "text;gold\nHi;1\n", "row 2: .*Its columns are: gold, text"),
        ("a.csv", "", "has no rows"),
        ("a.json", '[{"prompt": "a"},', "row 2: the list is not closed"),
        ("a.json", '[{"prompt": "a"}] [{"prompt": "b"}]', "text after the last row"),
        ("a.json", '[{"prompt": "a"}, {"prompt": b}]', "row 2: Expecting value near"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.xlsx", "", "is no data file"),
    ],
)
def test_a_bad_file_is_named(load, name, content, message):
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        load(content, name)


def numbered(numbers):
    return [{"prompt": f"Question {n}"} for n in numbers]


def prompts(data):
    return [int(problem.prompt.split()[1]) for problem in data]


def test_a_held_out_share_keeps_copies_together_and_does_not_depend_on_the_order(load):
    data = load(numbered([*range(100), *range(100)]), holdout=0.1)
    assert (len(data.train), len(data.eval), data.trained_on) == (180, 20, 0)
    assert set(prompts(load(numbered(reversed(range(100))), holdout=0.1).eval)) == set(prompts(data.eval))


def test_evaluation_is_capped_and_its_prompts_are_left_out_of_training(load, tmp_path):
    load([*numbered(range(90, 110)), {"prompt": " QUESTION 5\n"}], "eval.jsonl")
    data = load(numbered(range(100)), eval=str(tmp_path / "eval.jsonl"))
    assert (prompts(data.left_out), len(data.train), data.trained_on) == ([5, *range(90, 100)], 89, 0)
    kept = load(numbered(range(100)), eval=str(tmp_path / "eval.jsonl"), exclude_eval=False)
    assert (len(kept.train), kept.trained_on) == (100, 11 / 21)
    capped = load_splits(Data(train=str(tmp_path / "data.jsonl"), eval=str(tmp_path / "data.jsonl")), 7).eval
    assert len(capped) == 7 < max(prompts(capped))


CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: other
  data_files: other/all.csv
---
"""
REPOSITORY = {
    "README.md": CARD.encode(),
    "main/train-00001.parquet": parquet(numbered([3])),
    "main/train-00000.parquet": parquet(numbered([1, 2])),
    "main/test-00000.parquet": parquet(numbered([4])),
    "other/all.csv": b"prompt,answer\nQuestion 5,007\n",
}


def from_recipe(workdir, *overrides):
    return load_splits(load_recipe("quickstart", ["data.eval=null", *overrides], workdir=workdir).data)


def test_a_hub_data_set_is_read_by_subset_and_split(hub, tmp_path):
    hub.files["datasets/team/sums"] = REPOSITORY
    data = from_recipe(tmp_path, "data.train=team/sums", "data.subset=main", "data.eval_split=test")
    assert (prompts(data.train), prompts(data.eval)) == ([1, 2, 3], [4])
    assert data.commits == {"hf://datasets/team/sums": hub.head()}
    assert from_recipe(tmp_path, "data.train=team/sums", "data.subset=other").train[0].answer == "007"
    assert prompts(from_recipe(tmp_path, "data.train=hf://datasets/team/sums/main/test-00000.parquet").train) == [4]
    for overrides, message in (
        (["data.train=team/sums"], "one of the subsets of team/sums: main, other"),
        (["data.train=team/sums", "data.subset=main", "data.train_split=dev"], "one of test, train"),
        (["data.train=team/absent"], "cannot be fetched"),
        (["data.train=hf://datasets/team/sums/absent.csv"], "no file matches"),
    ):
        with pytest.raises(BadInput, match=message):
            from_recipe(tmp_path, *overrides)


def test_folders_and_patterns_are_read_by_their_files_names(load, tmp_path):
    from datasets import Dataset, DatasetDict

    (tmp_path / "plain").mkdir()
    for name, numbers in (("train-1", [1]), ("train-2", [2]), ("validation", [3]), ("pretraining", [4])):
        load(numbered(numbers), f"plain/{name}.jsonl")
    data = from_recipe(tmp_path, "data.train=plain", "data.eval=plain")
    assert (prompts(data.train), prompts(data.eval)) == ([1, 2], [3])
    assert prompts(from_recipe(tmp_path, "data.train=plain/*train*").train) == [4, 1, 2]
    (tmp_path / "cased").mkdir()
    for name, number in (("Training", 5), ("Test", 6)):
        load(numbered([number]), f"cased/{name}.jsonl")
    assert prompts(from_recipe(tmp_path, "data.train=cased").train) == [5]
    load("prompt\nQuestion 7", "cased/train-more.csv")
    load(numbered([8]), "cased/train.jsonl")
    with pytest.raises(BadInput, match="in another format"):
        from_recipe(tmp_path, "data.train=cased")
    splits = {"train": Dataset.from_list(numbered([7])), "test": Dataset.from_list(numbered([8]))}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    data = from_recipe(tmp_path, "data.train=saved", "data.eval=saved/test")
    assert (prompts(data.train), prompts(data.eval)) == ([7], [8])


def test_the_built_in_data_holds_out_other_prompts():
    data = load_splits(load_recipe("quickstart").data)
    assert (len(data.train), len(data.eval), data.trained_on) == (2000, 100, 0)


@pytest.mark.parametrize(
    ("content", "name", "message", "way_out"),
    [
        (
            [{"passage": "Ann has 3.", "question": "How many?"}],
            "a.jsonl",
            "column `passage`.*data.template",
            "question",
        ),
        ([{"question": "Which?", "choices": ["x", "y"]}], "a.jsonl", "without the column `choices`", "question"),
        ("prompt;answer\nOne?;1\nGrand Total;1\n;\n", "a.csv", "row 3: `Grand Total` looks like", None),
    ],
)
def test_what_would_probably_be_misread_is_refused_unless_the_recipe_settles_it(load, content, name, message, way_out):
    with pytest.raises(BadInput, match=message):
        load(content, name)
    assert len(load(content, name, **{"prompt_column": way_out} if way_out else {"strict": False}).train)


def test_what_only_looks_like_that_loads(load):
    assert len(load("topic,question,answer\nsum,2+3?,5\n", "a.csv").train) == 1
    rows = [{"question": "Which? A. x B. y", "options": {"A": "x", "B": "y"}, "context": None}]
    assert len(load([*rows, {"question": '[{"from": "A", "to": "B"}] Is there a path?'}]).train) == 2


def test_a_saved_data_set_gives_the_rows_that_were_saved_and_not_its_caches(tmp_path):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"prompt": "changed"})
    assert [problem.prompt for problem in load_splits(Data(train=str(tmp_path))).train] == [r["prompt"] for r in ROWS]
    assert len(load_splits(Data(train=str(tmp_path), strict=False)).train) == 4


def conversation(arguments):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    return [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Here."},
    ]


def test_earlier_calls_are_the_same_however_they_are_stored(load):
    def arrow_file(table):
        sink = io.BytesIO()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        return sink.getvalue()

    plain, sink = conversation({"town": "Oulu"}), io.BytesIO()
    as_json = pa.table({"prompt": pa.array([[*map(json.dumps, plain)]]).cast(pa.list_(pa.json_()))})
    pq.write_table(as_json, sink)
    stored = {
        "text.jsonl": [{"prompt": conversation('{"town": "Oulu"}')}],
        "struct.parquet": parquet([{"prompt": plain}, {"prompt": conversation({"street": "Main"})}]),
        "json.parquet": sink.getvalue(),
        "json.arrow": arrow_file(as_json),
    }
    for name, content in stored.items():
        assert load(content, name).train[0].messages[1]["tool_calls"] == plain[1]["tool_calls"], name


def test_sharegpt_loads_and_a_prompt_may_end_in_the_start_of_the_reply(load):
    turns = [
        {"from": "system", "value": "Be brief."},
        {"from": "human", "value": "Two?"},
        {"from": "gpt", "value": "2"},
    ]
    problem = load([{"conversations": turns}]).train[0]
    assert ([message["role"] for message in problem.messages], problem.answer) == (["system", "user"], "2")
    begun = [{"role": "user", "content": "Two?"}, {"role": "assistant", "content": "Well,"}]
    problem = load([{"prompt": begun}], template="{{ prompt }}!").train[0]
    assert [message["content"] for message in problem.messages] == ["Two?!", "Well,"]


def test_a_random_choice_in_a_template_follows_from_the_row(load):
    train = load(numbered(range(40)), template="{{ prompt }} {{ ['a', 'b'] | random }}").train
    assert [problem.prompt for problem in train] == [problem.prompt for problem in train]
    assert {problem.prompt[-1] for problem in train} == {"a", "b"}


def test_large_cells_are_read_a_few_at_a_time():
    from grpo.data.arrow_rows import _parquet_batches

    batches = list(_parquet_batches(io.BytesIO(parquet([{"prompt": "?", "tests": "x" * 2**21}] * 40))))
    assert (sum(map(len, batches)), max(batch.nbytes for batch in batches) <= 2**24) == (40, True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Who?", "Paragraph": "Ada wrote it."}, "without the column `Paragraph`"),
        ({"question": "Who?", "option1": "Ada", "option2": "Bo"}, "without the column `option1`"),
        ({"prompt": "Which?", "choices": ["red", "blue"]}, "without the column `choices`"),
        ({"messages": [{"role": "user", "content": "Go."}], "tools": [{"name": "add"}]}, "the column `tools`"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "robot", "value": "A"}]}, "from `robot`"),
    ],
)
def test_no_part_of_a_prompt_is_dropped_without_a_word(load, row, message):
    with pytest.raises(BadInput, match=message):
        load(json.dumps(row))


def test_other_speakers_a_system_column_and_json_answers_are_read(load):
    shared = {"conversations": [{"from": "Human", "value": "Q"}, {"from": "chatgpt", "value": "A"}]}
    own = {"messages": [{"role": "user", "content": "Q"}], "system": "Be brief.", "answer": {"a": [1, "é"]}}
    first, second = load(json.dumps(shared) + "\n" + json.dumps(own)).train
    assert (first.messages, first.answer) == ([{"role": "user", "content": "Q"}], "A")
    assert (second.messages[0]["content"], second.answer) == ("Be brief.", '{"a": [1, "é"]}')


@pytest.mark.parametrize("cell", ["#DIV/0!", "4,5", "2-", "(2)"])
def test_an_answer_that_a_spreadsheet_has_garbled_is_refused(load, cell):
    with pytest.raises(BadInput, match=r"row 3: .*spreadsheet's"):
        for problem in load(f"prompt;answer\nOne?;1,000\nTwo?;{cell}\n", "data.csv").train:
            require_plain_number(problem)


def test_the_built_in_data_sets_are_as_released_so_that_runs_on_them_resume():
    rows = json.dumps(
        {name: make() for name, make in TOY_DATA.items()}, default=bool
    )  # An image's bytes depend on zlib.
    assert hashlib.sha256(rows.encode()).hexdigest()[:16] == "5bc672872655736d"
