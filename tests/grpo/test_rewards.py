import json

import pytest

from grpo.data.settings import Data
from grpo.data.splits import load_splits
from grpo.rewards.built_in import exact, json_schema, math, number, overlong, regex
from tests.support.needs import gsm8k_folder


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "expected"),
    [
        (exact, " 007\n", "007", 1),
        (exact, "7", "007", 0),
        (number, "3 + 4, so it is $1,000.00.", "1000", 1),
        (number, "1,2,3", "3", 1),
        (number, "It is -5", "5", 0),
        (number, "It is \N{MINUS SIGN}5", "-5", 1),
        (number, "pages 10-12", "12", 1),
        (number, "about .5", "0.5", 1),
        (number, "4 or 5", "4", 0),
        (number, "none", "0", 0),
        (math, r"So \boxed{\frac{1}{2}}", "0.5", 1),
        (math, r"$\boxed{2\sqrt{2}}$", r"\sqrt{8}", 1),
        (math, r"\boxed{2}", r"2\sqrt{2}", 0),
        (math, r"The answer is 3", r"We get $\boxed{3}$.", 1),
        (math, "It costs $5 and $6.\n#### 1,100", "1100", 1),
        (math, "#### 2\nAdd them, and the answer is 9", "9", 1),
        (math, "The answer is 73", "72", 0),
        (math, "", "72", 0),
        (math, r"\boxed{0.00001}", "1e-05", 1),
        (number, "1000", "1E3", 1),
    ],
)
def test_built_in(reward, completion, answer, expected):
    assert reward(completion, answer) == expected


@pytest.mark.slow
@pytest.mark.parametrize("split", ["train", "test"])
def test_gsm8ks_own_solutions_score_one_and_fail_another_answer(split):
    file = gsm8k_folder() / f"{split}.jsonl"
    solutions = [json.loads(line)["answer"] for line in file.open()]
    answers = [problem.answer for problem in load_splits(Data(train=str(file))).train]
    assert set(map(math, solutions, answers)) == set(map(number, solutions, answers)) == {1.0}
    assert set(map(math, solutions[:300], (answer.replace(",", "") + "1" for answer in answers))) == {0.0}


def test_regex():
    texts = ("<a>1\n2</a>\n", "So <a>1</a>", "<a>")
    assert [*map(regex("<a>.*</a>"), texts), *map(regex("<a>.*</a>", whole=True), texts)] == [1, 1, 0, 1, 0, 0]


def test_json_against_a_schema():
    reward = json_schema({"type": "object", "required": ["n"], "properties": {"n": {"type": "number"}}})
    assert list(map(reward, ('{"n": 1}', ' ```json\n{"n": 1}\n```'))) == [1, 1]
    assert set(map(reward, ('{"n": "1"}', '{"n": NaN}', 'Here: {"n": 1}', "{}", "", "[" * 10**5))) == {0}


def test_the_overlong_penalty_is_trls():
    from trl.rewards import get_soft_overlong_punishment

    replies = [[0] * length for length in range(1, 30)]
    expected = get_soft_overlong_punishment(20, 4)(replies)
    assert [overlong()("", ids, 20) for ids in replies] == [overlong(4, 20)("", ids, 99) for ids in replies] == expected
